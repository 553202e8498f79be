"""The checks of a paused or busy sink can fail."""

from coordinator.features.outbox.relay import RelayRun
from coordinator_storage.outbox.items import SINK_PAUSES

from .planting import caught, never_store


def test_a_pause_that_is_not_stored_is_caught(monkeypatch):
    never_store(monkeypatch, SINK_PAUSES)
    caught(features=["SinkPauses"], within=60, checks={"sink pause"})


def test_a_question_that_is_sent_after_its_timeout_is_caught(monkeypatch):
    async def never(relay, item, body):
        return False

    monkeypatch.setattr(RelayRun, "_is_closed_question", never)
    caught(features=["SinkPauses"], within=40, checks={"closed question"})


def test_a_sink_that_gets_more_than_its_max_running_is_caught(monkeypatch):
    monkeypatch.setattr(RelayRun, "_has_room", lambda relay, name: name not in relay._paused)
    caught(features=["Replies"], first=92, within=200, checks={"max_running"})
