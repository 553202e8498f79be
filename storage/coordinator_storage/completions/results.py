"""A subtask's whole result, and how long it must be kept. Its publication has only a summary."""

from ..codec import from_text
from ..errors import InvalidInput, NotFound
from ..journal import Journal, Query
from ..submissions.records import Failure, Settlement
from ..submissions.tables import SUBMISSIONS, settlement_of
from ..values import Json, clip, loads, utf8_size
from .ledger import SUMMARY_BYTES, DispatchLedger
from .records import CompletionOutcome, CompletionResource
from .tables import DISPATCHES, PUBLICATIONS

COMPLETION_OUTCOMES: dict[str, CompletionOutcome] = {
    "completed": "completed",
    "failed": "failed",
    "aborted": "terminated",
}


async def is_result_needed(journal: Journal, origin: str) -> bool:
    """Say whether a settled task's result is still owed, or could be read by a replay of its parent."""
    facts = loads(origin)
    if "task" not in facts:
        return False
    dispatch = await journal.get(DISPATCHES, facts["task"][0])
    if dispatch is not None and dispatch.closed_at is None:
        return True
    parent = await journal.get(SUBMISSIONS, facts["parent_submission"])
    return parent is not None and parent.settled_at is None


async def has_needed_result(journal: Journal, child_key: str) -> bool:
    query = Query(SUBMISSIONS, [("session_key", "=", child_key)], index="submissions_by_session")
    for row in (await journal.look(query))[0]:
        if row.origin is not None and await is_result_needed(journal, row.origin):
            return True
    return False


def summary_of(result: str | None) -> str:
    text = result or ""
    return clip(loads(text) if text.startswith('"') else text, SUMMARY_BYTES)


async def settlement_of_task(journal: Journal, resource: CompletionResource) -> Settlement:
    if row := await journal.get(SUBMISSIONS, resource.publication_id):
        return settlement_of(row)
    # The task never ran, or its session has been deleted. The summary is all that there is.
    id, summary = resource.publication_id, resource.summary
    if resource.outcome == "completed":
        return Settlement(submission_id=id, outcome="completed", result=summary)
    if resource.outcome == "failed":
        return Settlement(submission_id=id, outcome="failed", error=Failure("invalid", "", summary))
    return Settlement(submission_id=id, outcome="aborted", error=Failure("aborted", "", summary))


async def read_uri(journal: Journal, uri: str) -> Json:
    if not isinstance(uri, str) or not uri.startswith("agent://"):
        raise InvalidInput(f"a result's uri starts with agent://, unlike {uri!r:.60}")
    utf8_size(uri, "the uri")
    publication_id = uri.removeprefix("agent://")
    await journal.flush()
    row = await journal.get(SUBMISSIONS, publication_id)
    if row is not None and row.outcome is not None and loads(row.origin or "{}").keys() - {"trace"}:
        await journal.flush()
        return settlement_of(row).result
    query = Query(PUBLICATIONS, [("publication_id", "=", publication_id)], index="publications_by_id")
    for publication in await journal.select(query):
        resource = from_text(publication.resource, CompletionResource)
        ledger = await DispatchLedger.load(journal, publication.dispatch_id)
        if ledger is not None and ledger.row.plan is None and publication.committed_at is not None:
            return resource.summary
        if resource.outcome != "completed":
            return None
    raise NotFound(f"there is no result at {uri!r:.100}: it is not published yet, or has been deleted")
