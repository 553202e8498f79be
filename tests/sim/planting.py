"""For tests that patch a bug into the product, and expect the simulator to find it."""

import pytest

from coordinator_sim.workload import built_in
from coordinator_storage.journal import Transaction


def never_store(monkeypatch, forgotten):
    put = Transaction.put
    monkeypatch.setattr(Transaction, "put", lambda tx, table, row: table is forgotten or put(tx, table, row))


def caught(*, features, within, checks, first=0, loop="trio"):
    """Return the first seed of the built-in workload that fails. It must fail one of `checks`.

    `first` is one that is known to. The search goes on from there, since seeds shift as code changes.
    """
    subject = built_in(features, loop=loop)
    for seed in range(first, first + within):
        if violation := subject.run(seed).violation:
            assert violation.check in checks, f"seed {seed}: {violation}"
            return seed
    pytest.fail(f"the bug survived {within} seeds")
