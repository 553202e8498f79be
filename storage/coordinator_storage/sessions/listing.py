"""Pages of the sessions that exist."""

from ..journal import Condition, Journal, Query, beginning_with
from ..submissions.inputs import escape
from ..values import ABSENT, Absent
from .tables import SESSIONS, SessionRow


async def list_sessions(
    journal: Journal, limit: int, after: str | None, agent: str | None, tenant: str | Absent | None
) -> list[SessionRow]:
    """By key."""
    where: list[Condition] = [("deleted_at", "is", None)]
    if after is not None:
        where.append(("session_key", ">", after))
    if agent is not None:
        where += beginning_with("session_key", f"agent:{escape(agent)}:")
    if tenant is not ABSENT:
        where.append(("tenant", "is", None) if tenant is None else ("tenant", "=", tenant))
    index = None if tenant is ABSENT else "sessions_by_tenant"
    return await journal.select(Query(SESSIONS, where, SESSIONS.key, limit=limit, index=index))


async def list_by_tenant(journal: Journal, last: SessionRow | None) -> list[SessionRow]:
    """The page after `last`, from the index that holds no deleted session. Null has a read of its own."""
    size, page, position = journal.environment.tuning.page_rows, [], ("", "")
    if last is None or last.tenant is None:
        page = await list_sessions(journal, size, last.session_key if last else "", None, None)
    else:
        position = (last.tenant, last.session_key)
    if room := size - len(page):
        order = ("tenant", "session_key")
        where: list[Condition] = [
            ("deleted_at", "is", None),
            ("tenant", "is not", None),
            (order, ">", position),
        ]
        page += await journal.select(Query(SESSIONS, where, order, limit=room, index="sessions_by_tenant"))
    return page
