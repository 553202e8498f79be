"""What the command line names: the built-in workload, or `module:scenario`."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import attrs

from coordinator_storage import InvalidInput

from .program import Loop, Setup
from .search import Subject
from .workload import built_in
from .workload.feature import default_loop

_MODULE_SETTINGS = ("agents", "sinks", "adapters", "daemon", "handlers", "faults", "time_limit", "tolerate")


@attrs.frozen
class Target:
    """It can be pickled, so that each worker process loads the subject for itself."""

    name: str | None
    features: tuple[str, ...] = ()
    scale: float = 1.0
    loop: Loop | None = None
    compares: bool = False

    def loop_of(self, seed: int) -> Loop:
        return (self.loop or default_loop(seed)) if self.name is None else _import_setup(self.name).handlers

    def load(self) -> Subject:
        if self.name is None:
            if self.compares:
                raise InvalidInput("--compare needs a scenario; the built-in workload has its own such check")
            return built_in(self.features, scale=self.scale, loop=self.loop)
        if self.features:
            raise InvalidInput("--feature picks from the built-in workload; leave it out with a scenario")
        if self.loop:
            raise InvalidInput("--loop is for the built-in workload; set `handlers` in the scenario's module")
        return _import_subject(self.name, self.compares)


@cache
def _import_subject(name: str, compares: bool) -> Subject:
    """It is kept, with the runs that it compares others to."""
    setup, flags = _import_setup(name), " --compare" if compares else ""
    return Subject(lambda _: setup, lambda seed: f"coordinator-sim replay {seed} {name}{flags}", compares)


@cache
def _import_setup(name: str) -> Setup:
    """The scenario's module gives the keywords of `simulate` as globals, and any others in `options`."""
    module_name, _, scenario_name = name.partition(":")
    if not scenario_name or module_name.endswith(".py"):
        raise InvalidInput(f"{name!r:.100} must be module:function, such as desk:scenario for ./desk.py")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module, scenario = pkgutil.resolve_name(module_name), pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidInput(f"cannot load {name!r:.100} from this folder: {error}") from error
    found = _settings_in(vars(module))
    if "agents" not in found:
        raise InvalidInput(
            f"{module_name} must define `agents`: a list of Agent, or a function that gives one. "
            "An imported module of that name does not count; define AGENTS beside it"
        )
    try:
        options = found.pop("options", {})
        if not isinstance(options, Mapping):
            raise InvalidInput(f"options must be a dict, not {options!r:.60}")
        return Setup.from_keywords(scenario, {**found, **options})
    except InvalidInput as error:
        raise InvalidInput(
            f"in {module_name}, {error}; if that global is not meant for the simulator, rename it"
        ) from error


def _settings_in(names: Mapping[str, Any]) -> dict[str, Any]:
    """A setting may be spelled in any case, and lower case wins.

    A module is never a setting, nor is a class such as `Faults` or `Daemon`, whose name only looks like one.
    """
    return {
        name.lower(): value
        for name, value in sorted(names.items(), key=lambda item: item[0].islower())
        if name.lower() in (*_MODULE_SETTINGS, "options")
        and not inspect.ismodule(value)
        and (name.islower() or not inspect.isclass(value))
    }
