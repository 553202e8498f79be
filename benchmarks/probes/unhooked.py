"""The echo workload with the directory's hooks taken out of the runtime."""

from pathlib import Path
from typing import Any
from unittest import mock

from coordinator.supervisors.life import Life

from ..contenders import ours
from ..trial import Figures


def _is_the_directorys(hook: Any) -> bool:
    return getattr(hook, "func", hook).__module__.startswith("coordinator.messaging")


def measure(folder: Path, **arguments: Any) -> Figures:
    start, removed = Life.start, []

    async def start_without_hooks(life: Life) -> None:
        for hooks in (life.runtime.on_settle, life.runtime.on_abort, life.runtime.on_delete):
            removed.extend(hook for hook in hooks if _is_the_directorys(hook))
            hooks[:] = [hook for hook in hooks if hook not in removed]
        await start(life)

    with mock.patch.object(Life, "start", start_without_hooks):
        figures = ours.measure(folder, **arguments)
    if not removed:
        raise RuntimeError("the directory has no hooks where this looks for them, so nothing was compared")
    return figures
