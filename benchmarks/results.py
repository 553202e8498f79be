"""The figures of one section's run, as they are kept in JSON."""

import json
import statistics
from pathlib import Path
from typing import Any

import attrs


@attrs.define
class Results:
    """Each measurement has a `case`, a `contender`, its `figures` and, for a peer, its `settings`."""

    machine: dict[str, Any]
    options: dict[str, Any]
    measurements: list[dict[str, Any]] = attrs.field(factory=list)
    commit: str | None = None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(attrs.asdict(self), indent=1) + "\n")

    def figures(self, case: str, contender: str = "ours") -> list[dict[str, Any]]:
        return [m["figures"] for m in self.measurements if (m["case"], m["contender"]) == (case, contender)]

    def values(self, case: str, contender: str = "ours", figure: str = "turns_per_second") -> list[float]:
        return [figures[figure] for figures in self.figures(case, contender)]

    def median(self, case: str, contender: str = "ours", figure: str = "turns_per_second") -> float | None:
        values = self.values(case, contender, figure)
        return statistics.median(values) if values else None


def load_results(folder: Path) -> dict[str, Results]:
    return {path.stem: Results(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))}
