"""The settings that decide durability, as a contender's own connection reports them."""

from typing import Any


def sqlite_durability(connection: Any) -> dict[str, Any]:
    names = ("journal_mode", "synchronous")
    return {name: connection.execute(f"pragma {name}").fetchall()[0][0] for name in names}


def postgres_durability(connection: Any) -> dict[str, Any]:
    names = ("fsync", "synchronous_commit")
    return {name: connection.execute(f"show {name}").fetchall()[0][0] for name in names}
