"""What the command line names: the built-in workload, or `module:scenario`."""

import os
import pkgutil
import sys
from functools import cache

import attrs

from coordinator_storage import InvalidInput

from .program import Setup
from .search import Subject
from .workload import built_in

_MODULE_SETTINGS = ("agents", "sinks", "adapters", "daemon", "handlers", "faults", "time_limit")


@attrs.frozen
class Target:
    """It can be pickled, so that each worker process loads the subject for itself."""

    name: str | None
    features: tuple[str, ...] = ()
    scale: float = 1.0

    def load(self) -> Subject:
        if self.name is None:
            return built_in(self.features, scale=self.scale)
        if self.features:
            raise InvalidInput("--feature picks from the built-in workload; leave it out with a scenario")
        setup = _import_setup(self.name)
        return Subject(lambda _: setup, lambda seed: f"coordinator-sim replay {seed} {self.name}")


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
    found = {key.lower(): value for key, value in vars(module).items()}
    if "agents" not in found:
        raise InvalidInput(
            f"{module_name} must define `agents`: a list of Agent, or a function that gives one"
        )
    keywords = {key: found[key] for key in _MODULE_SETTINGS if key in found}
    return Setup.from_keywords(scenario, {**keywords, **found.get("options", {})})
