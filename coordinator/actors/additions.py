"""How a feature adds its own rows to a settlement, an abort or a deletion."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import attrs

from coordinator_storage.journal import Journal, Transaction
from coordinator_storage.journal.tables import Read
from coordinator_storage.submissions.ledger import Verdict
from coordinator_storage.submissions.records import SubmissionInput
from coordinator_storage.submissions.tables import SubmissionRow


@attrs.frozen
class Addition:
    """`apply(tx, *answers)` runs after the lifecycle's own changes, with a current answer to each read."""

    apply: Callable[..., object]
    reads: Sequence[Read] = ()


@attrs.define
class Ending:
    """A settlement that is about to be made. `rows` are `row` and those that joined it."""

    row: SubmissionRow
    rows: list[SubmissionRow]
    input: SubmissionInput | None
    verdict: Verdict


async def prepare_additions(
    journal: Journal, additions: Iterable[Addition | None]
) -> Callable[[Transaction], None]:
    """Do the reads at one moment. The caller must apply the result before it next awaits."""
    wanted = [addition for addition in additions if addition is not None]
    reads = [read for addition in wanted for read in addition.reads]
    answers: list[list[Any]] = await journal.look(*reads) if reads else []

    def apply(tx: Transaction) -> None:
        remaining = iter(answers)
        for addition in wanted:
            addition.apply(tx, *islice(remaining, len(addition.reads)))

    return apply
