"""One measurement, in a process and a folder of its own."""

import ctypes
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import attrs

Figures = dict[str, Any]

_HERE = Path(__file__).parent
_DURABLE = ({"journal_mode": "wal", "synchronous": 2}, {"fsync": "on", "synchronous_commit": "on"})


class TrialFailed(Exception):
    """A measurement gave no figures that can be trusted."""


def command_for(function: str, folder: str, arguments: dict[str, Any]) -> list[str]:
    """The process that calls `function`, and leaves what it returns in the folder's `figures.json`."""
    return [sys.executable, "-m", "benchmarks.trial", json.dumps([function, folder, arguments])]


@attrs.frozen
class Trial:
    """`function` is `module:name` within this package, and is called with a folder and `arguments`."""

    case: str
    contender: str
    function: str
    arguments: dict[str, Any] = attrs.field(factory=dict)
    sync_delay_ms: int = 0
    timeout_seconds: float | None = 600

    def run(self, scratch: Path) -> Figures:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                done = subprocess.run(
                    command_for(self.function, folder, self.arguments),
                    cwd=_HERE.parent,
                    env={**os.environ, **self._slow_disk(scratch)},
                    capture_output=True,
                    text=True,
                    timeout=self.timeout_seconds,
                )
            except subprocess.TimeoutExpired:
                raise TrialFailed(f"{self.case} timed out for {self.contender}") from None
            if done.returncode:
                raise TrialFailed(f"{self.case} failed for {self.contender}:\n{done.stderr[-4000:]}")
            figures: Figures = json.loads(Path(folder, "figures.json").read_text())
        must_be_durable = "durability" in figures or self.function.startswith("contenders.")
        if must_be_durable and (durability := figures.get("durability")) not in _DURABLE:
            raise TrialFailed(f"{self.contender} ran with weaker durability, or reported none: {durability}")
        if self.sync_delay_ms and not figures["delayed_syncs"]:
            raise TrialFailed(f"the syncs of {self.contender} did not pass through the slow disk")
        return figures

    def _slow_disk(self, scratch: Path) -> dict[str, str]:
        if not self.sync_delay_ms:
            return {}
        library = scratch / "slow_disk.so"
        if not library.exists():
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, _HERE / "slow_disk.c"], check=True)
        return {"LD_PRELOAD": str(library), "SYNC_DELAY_MS": str(self.sync_delay_ms)}


def _serve(function: str, folder: str, arguments: dict[str, Any]) -> None:
    figures = pkgutil.resolve_name(f"benchmarks.{function}")(Path(folder), **arguments)
    if "SYNC_DELAY_MS" in os.environ:
        figures["delayed_syncs"] = ctypes.c_long.in_dll(ctypes.CDLL(None), "delayed_syncs").value
    Path(folder, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    # An ordinary exit would wait for the peers' threads, which poll for ever.
    try:
        _serve(*json.loads(sys.argv[1]))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
