"""The features of the built-in workload."""

from .deletion import Deletion
from .feature import Feature
from .stores import BareStore
from .turns import Turns
from .watches import Watches

FEATURES: tuple[type[Feature], ...] = (
    Turns,
    Deletion,
    Watches,
    BareStore,
)
