"""Where the 100-session workload spends its time: py-spy's samples of the thread that holds the GIL."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

from ..trial import Figures, command_for
from .checks import require

PARTS = {
    "merging transactions": ("Journal.submit ",),
    "admission": ("core/admission.py",),
    "claim": ("core/lifecycle.py",),
    "settlement": ("core/settling.py",),
    "handler's task": ("Engine.launch ", "actors/tasks.py"),
    "`send` and `wait`": ("bench/echo.py",),
    "actors' queue": ("actors/actor.py",),
    "writer's thread": ("_Job._run ",),
}
"""A sample belongs to the first part that names one of its frames."""

_REST = "loop and the rest"


def summarize(stacks: str) -> Figures:
    """Each line of `stacks` holds frames from the outermost in, joined by `;`, and then a count."""
    parts, functions = Counter(), Counter()
    for line in stacks.splitlines():
        stack, count = line.rsplit(" ", 1)
        if "importlib" not in stack:
            part = next((name for name, marks in PARTS.items() if any(m in stack for m in marks)), _REST)
            parts[part] += int(count)
            functions[stack.rpartition(";")[2]] += int(count)
    # Code that was renamed would otherwise pass unseen into the rest.
    require([name for name in PARTS if name not in parts], [], "the parts with no sample")
    return {
        "shares": {name: count / parts.total() for name, count in parts.items()},
        "largest_function": max(functions.values()) / parts.total(),
    }


def measure(folder: Path, seconds: float) -> Figures:
    workload = {"workload": "sessions-100", "seconds": seconds}
    py_spy, stacks = Path(sys.executable).with_name("py-spy"), folder / "stacks"
    options = ["--gil", "--nolineno", "--full-filenames", "--format=raw", f"--output={stacks}"]
    trial = command_for("contenders.ours:measure", str(folder), workload)
    # py-spy's exit status says nothing of the program that it ran, whose figures do.
    subprocess.run([py_spy, "record", *options, "--", *trial], check=False)
    require((folder / "figures.json").exists(), True, "whether the workload finished")
    return summarize(stacks.read_text())
