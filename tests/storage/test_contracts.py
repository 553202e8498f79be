"""The shipped contract suites, on every backend."""

import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from coordinator_storage import open_store
from coordinator_storage.testing import CompletionStoreContract, SubmissionStoreContract


class OnEveryBackend:
    part = None

    @pytest.fixture(autouse=True)
    def _database(self, database):
        self.database = database

    @asynccontextmanager
    async def open_store(self):
        async with open_store(self.database) as store:
            yield getattr(store, self.part)


class TestSubmissions(OnEveryBackend, SubmissionStoreContract):
    part = "submissions"


class TestCompletions(OnEveryBackend, CompletionStoreContract):
    part = "completions"


THIRD_PARTY = """
from contextlib import asynccontextmanager
from coordinator_storage import open_store
from coordinator_storage.testing import SubmissionStoreContract

class Careless:
    '''No subclass of ours, and it tells the loser of a claim that it won.'''
    def __init__(self, inner):
        self.inner = inner
    def __getattr__(self, name):
        return getattr(self.inner, name)
    async def claim_submission(self, claim):
        return await self.inner.claim_submission(claim) or await self.get_submission(claim.submission_id)

class TestCareless(SubmissionStoreContract):
    @asynccontextmanager
    async def open_store(self):
        async with open_store(":memory:") as store:
            yield Careless(store.submissions)
"""


def test_a_suite_catches_a_broken_store_without_plugins_or_assertions(tmp_path, monkeypatch):
    (tmp_path / "test_careless.py").write_text(THIRD_PARTY)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-O", "-m", "pytest", "-q", "-k", "concurrent_claims or new_store"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout
    assert "1 failed, 1 passed" in output
    assert "FAILED test_careless.py::TestCareless::test_one_of_concurrent_claims_wins" in output


def test_a_suite_without_a_store_says_what_is_missing():
    with pytest.raises(NotImplementedError, match="must define open_store"):
        SubmissionStoreContract().test_a_new_store_is_empty()
