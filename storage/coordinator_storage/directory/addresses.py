"""Addresses: `session:<id>`, and `agent:<owning session's id>:<child id>`, with each id escaped."""

from typing import Literal, TypeAlias
from urllib.parse import unquote

import attrs

from ..errors import InvalidInput
from ..submissions.inputs import escape
from ..values import show

ObjectKind: TypeAlias = Literal["session", "agent"]


@attrs.frozen(kw_only=True)
class Address:
    """An address taken apart. `str()` puts it together again."""

    session_id: str
    """The session itself or, for a child, the session that owns it."""
    child_id: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `session:<id>` or `agent:<session id>:<child id>`. Anything else raises `InvalidInput`."""
        ids = [unquote(part) for part in text.split(":", 3)[1:]] if isinstance(text, str) else []
        if len(ids) in (1, 2) and all(ids):
            address = cls(session_id=ids[0], child_id=ids[1] if len(ids) == 2 else None)
            if str(address) == text:  # One spelling, so that equal addresses are equal strings.
                return address
        raise InvalidInput(
            f"{show(text)} is a malformed address; write session:<id> or agent:<session id>:<child id>, "
            "with %25 for % and %3A for : inside an id"
        )

    @property
    def object_kind(self) -> ObjectKind:
        """It is "agent" for the address of a child, and otherwise "session"."""
        return "session" if self.child_id is None else "agent"

    def __str__(self) -> str:
        if self.child_id is None:
            return f"session:{escape(self.session_id)}"
        return f"agent:{escape(self.session_id)}:{escape(self.child_id)}"


def looks_like_address(text: str) -> bool:
    """Such a text is never a name, so that no name can stand in for someone's address."""
    return text.startswith(("session:", "agent:"))


def session_address(session_key: str, root_key: str | None = None) -> str:
    """The address of one of this database's sessions. A subagent is owned by the root of its tree."""
    if root_key is None:
        return str(Address(session_id=session_key))
    return str(Address(session_id=root_key, child_id=session_key))
