"""The checks of retries and of erasures can fail."""

import json

import attrs

from coordinator.core.attempt import Attempt
from coordinator.features import retries
from coordinator.features.erasing import Eraser
from coordinator_storage.erasing import remains
from coordinator_storage.erasing.tables import ERASURES
from coordinator_storage.journal.sqlite import SqliteBackend
from coordinator_storage.sessions import settled

from .planting import caught, never_store

LEFT_IN_A_FILE = {"erased text is in no file"}


async def nothing(*_):
    return True


def test_a_retry_that_inherits_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(retries, "inherit", lambda *args: [])
    caught(features=["Retries"], within=10, checks={"a retry repeats nothing", "a retry has its messages"})


def test_a_retry_whose_steps_have_new_keys_is_caught(monkeypatch):
    monkeypatch.setattr(Attempt, "first_submission_id", property(lambda it: it.row.submission_id))
    caught(features=["Retries"], within=10, checks={"one key for a step"})


def test_a_retry_that_loses_its_taken_messages_is_caught(monkeypatch):
    async def none(*_):
        return "[]"

    monkeypatch.setattr(retries, "_taken_messages", none)
    caught(features=["Retries"], within=10, checks={"a retry has its messages"})


def test_a_parent_that_keeps_a_copied_failure_is_caught(monkeypatch):
    completion = retries._completion

    async def only_the_first_time(journal, result):
        return json.loads(result) if retries.is_inherited(result) else await completion(journal, result)

    monkeypatch.setattr(retries, "_completion", only_the_first_time)
    caught(features=["Retries"], within=60, checks={"a parent takes up a repair"})


def test_a_retried_turn_that_is_listed_as_needing_a_retry_is_caught(monkeypatch):
    monkeypatch.setattr(settled, "needs_retry", lambda info: True)
    caught(features=["Retries"], within=30, checks={"a retried turn needs no retry"})


def test_a_log_that_is_not_emptied_is_caught(monkeypatch):
    monkeypatch.setattr(SqliteBackend, "empty_log", nothing)
    caught(features=["Erasure"], within=10, checks=LEFT_IN_A_FILE)


def test_mail_that_keeps_its_text_is_caught(monkeypatch):
    monkeypatch.setattr(Eraser, "_blank_mail", nothing)
    caught(features=["Erasure"], within=20, checks=LEFT_IN_A_FILE)


def test_an_erasure_that_is_not_stored_is_caught(monkeypatch):
    never_store(monkeypatch, ERASURES)
    caught(features=["Erasure"], within=10, checks={"a repeat erases nothing"})


def test_a_second_receipt_for_a_deleted_sessions_mail_is_caught(monkeypatch):
    blank = remains.blank

    def blank_twice(journal, record):
        blank(journal, record)
        blank(journal, attrs.evolve(record, message_id=f"{record.message_id} again"))

    monkeypatch.setattr(remains, "blank", blank_twice)
    caught(features=["Directory"], within=20, checks={"one receipt for a message"})
