"""The contracts' functions and constants that need no store."""

import hashlib
import inspect
import json
from types import SimpleNamespace

import attrs
import pytest
import trio

import coordinator_storage as storage
from coordinator_storage import (
    CompletionIntent,
    CompletionResource,
    CompletionTarget,
    DispatchReceipt,
    Durability,
    InvalidInput,
    Message,
    PayloadContext,
    admit_submission_with_backend,
    compute_completion_delivery_id,
    compute_completion_intent_revision,
    is_submission_payload,
    submission_store_session_id,
)
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.testing.submissions.steps import ACCEPTED_AT, SESSION, direct, dispatch

from .rigs import SetClock


def test_the_constants_are_the_contracts():
    assert storage.DURABILITY_DEFAULT_MAX_ATTEMPTS == 10
    assert storage.DURABILITY_DEFAULT_TIMEOUT_MS == 3_600_000
    assert storage.LEASE_DURATION_MS == 30_000
    assert storage.COMPLETION_DURABILITY_VERSION == 1


# Session keys and inputs


def key_of(agent, id, session):
    return submission_store_session_id(SimpleNamespace(agent=agent, id=id, session=session))


def test_a_session_key_escapes_only_percent_and_colon():
    assert key_of("chat", "alice", "default") == "agent:chat:alice:default"
    assert key_of("a:b", "50%", "é /\0%3A") == "agent:a%3Ab:50%25:é /\0%253A"


def test_every_address_has_its_own_key():
    parts = ["a", ":", "a:", ":a", "%", "%3A", "%3a", "%25", "%C3%A9", "é", "\0"]
    for address in ((agent, id, session) for agent in parts for id in parts for session in parts):
        assert split_session_key(key_of(*address)) == address


def test_no_part_of_a_key_is_empty_or_loosely_escaped():
    for address in [("", "b", "c"), ("a", "", "c"), ("a", "b", "")]:
        with pytest.raises(InvalidInput, match="empty"):
            key_of(*address)
    for key in [
        "",
        "agent:a:b",
        "agent:a:b:c:d",
        "agent:a::c",
        "other:a:b:c",
        "agent:%61:b:c",
        "agent:%:b:c",
    ]:
        with pytest.raises(InvalidInput, match="not a session key"):
            split_session_key(key)


OPTIONS = {
    "session": "side",
    "initial_data": None,
    "uid": "uid",
    "join_while_busy": False,
    "tenant_id": "acme",
    "actor": {"name": "Alice"},
    "durability": Durability(max_retry=1, timeout_at=2),
}


def test_a_dispatch_becomes_an_input_under_its_own_id():
    made = storage.create_dispatch_agent_submission_input(dispatch("a", **OPTIONS))
    assert made == attrs.evolve(direct("a", **OPTIONS), kind="dispatch")


@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_a_direct_input_gets_a_fresh_id_and_the_time(options):
    first, second = (
        storage.create_direct_agent_submission_input(
            agent="chat", id="alice", message=Message("hello"), environment=SetClock(ACCEPTED_AT), **options
        )
        for _ in range(2)
    )
    assert first == direct(first.submission_id, **options)
    assert first.submission_id != second.submission_id


# The payload check

CONTEXT = PayloadContext(kind="direct", submission_id="a", store_session_id=SESSION, accepted_at=ACCEPTED_AT)
PAYLOAD = {
    "kind": "direct",
    "submission_id": "a",
    "agent": "chat",
    "id": "alice",
    "session": "default",
    "message": {"body": "hello"},
    "accepted_at": ACCEPTED_AT,
}


def test_a_payload_must_agree_with_its_row():
    for payload in (PAYLOAD, direct("a"), direct("a", **OPTIONS | {"session": "default"})):
        assert is_submission_payload(payload, CONTEXT) is True
        for change in [
            {"kind": "dispatch"},
            {"submission_id": "b"},
            {"store_session_id": "x"},
            {"accepted_at": 1},
        ]:
            assert is_submission_payload(payload, attrs.evolve(CONTEXT, **change)) is False
    assert not is_submission_payload(PAYLOAD | {"kind": "other"}, attrs.evolve(CONTEXT, kind="other"))


def test_a_payload_is_an_object_with_every_required_field():
    for payload in (None, [], "text", 7, json.dumps(PAYLOAD)):
        assert is_submission_payload(payload, CONTEXT) is False
    for missing in PAYLOAD:
        assert is_submission_payload({k: v for k, v in PAYLOAD.items() if k != missing}, CONTEXT) is False


@pytest.mark.parametrize(
    "change",
    [
        {"agent": 7},
        {"session": ""},
        {"accepted_at": str(ACCEPTED_AT)},
        {"message": "hello"},
        {"message": {"body": None}},
        {"message": {"body": "", "kind": "other"}},
        {"message": {"body": "", "kind": []}},
        {"message": {"body": "", "type": 7}},
        {"message": {"body": "", "attachments": None}},
        {"uid": 7},
        {"instance_uid": 7},
        {"tenant_id": []},
        {"join_while_busy": 0},
        {"actor": "me"},
        {"durability": {}},
        {"durability": {"max_retry": True, "timeout_at": 1}},
        {"durability": {"max_retry": 1, "timeout_at": 2**63}},
        {"reply_to": {"sink": "mail"}},
        {"reply_to": {"sink": 7, "target": 1}},
    ],
    ids=str,
)
def test_a_payload_with_a_malformed_field_is_rejected(change):
    assert is_submission_payload(PAYLOAD | change, CONTEXT) is False


# Admission on somebody else's backend


class Rows:
    """Keeps rows as dicts. The callbacks named in `awaited` are async."""

    def __init__(self, awaited=(), stored_as=lambda text: text):
        self.rows, self.receipts, self.stored_as = {}, {}, stored_as
        for name in awaited:
            setattr(self, name, self._made_async(getattr(self, name)))

    @staticmethod
    def _made_async(callback):
        async def call(argument):
            await trio.lowlevel.checkpoint()
            return callback(argument)

        return call

    def get_dispatch_receipt(self, submission_id):
        return self.receipts.get(submission_id)

    def insert_if_absent(self, row):
        self.rows.setdefault(row.submission_id, attrs.asdict(row) | {"payload": self.stored_as(row.payload)})

    def get_existing(self, submission_id):
        return self.rows.get(submission_id)

    def parse_submission(self, row):
        return f"parsed {row['submission_id']}"


def dispatched(id, **fields):
    return storage.create_dispatch_agent_submission_input(dispatch(id, **fields))


CALLBACKS = ("get_dispatch_receipt", "insert_if_absent", "get_existing")


@pytest.mark.parametrize("awaited", [(), *zip(CALLBACKS), CALLBACKS], ids=str)
@pytest.mark.parametrize(
    "stored_as", [str, json.loads, lambda text: json.dumps(json.loads(text), sort_keys=True)]
)
async def test_admission_tells_a_replay_from_a_conflict_on_any_backend(awaited, stored_as):
    backend = Rows(awaited, stored_as)

    async def admit(input):
        admission = admit_submission_with_backend(input, backend)
        assert inspect.isawaitable(admission) == bool(awaited)
        return await admission if awaited else admission

    for data in ({"a": 1, "b": 2}, {"b": 2.0, "a": 1}):
        admission = await admit(dispatched("a", initial_data=data))
        assert (admission.kind, admission.submission) == ("submission", "parsed a")
    assert (await admit(dispatched("a", initial_data={"a": True, "b": 2}))).kind == "conflict"
    assert list(backend.rows) == ["a"]


def test_the_inserted_row_passes_the_payload_check():
    backend = Rows(stored_as=json.loads)
    admit_submission_with_backend(direct("a"), backend)
    row = backend.rows["a"]
    payload = row.pop("payload")
    assert PayloadContext(**row) == CONTEXT
    assert is_submission_payload(payload, CONTEXT)


def test_a_receipt_answers_a_dispatch_and_never_a_direct_input():
    backend = Rows()
    backend.receipts["a"] = receipt = DispatchReceipt(submission_id="a", accepted_at=1)
    admission = admit_submission_with_backend(dispatched("a"), backend)
    assert (admission.kind, admission.receipt, backend.rows) == ("retained_receipt", receipt, {})
    assert admit_submission_with_backend(direct("a"), backend).kind == "submission"


@pytest.mark.parametrize("damage", [{"kind": "dispatch"}, {"payload": "{"}, {"payload": None}])
def test_a_row_of_another_kind_or_with_no_readable_payload_is_a_conflict(damage):
    backend = Rows()
    admit_submission_with_backend(direct("a"), backend)
    backend.rows["a"] |= damage
    assert admit_submission_with_backend(direct("a"), backend).kind == "conflict"


def test_a_backend_that_loses_the_row_is_reported():
    backend = Rows()
    backend.insert_if_absent = lambda row: None
    with pytest.raises(RuntimeError, match="no row for 'a'"):
        admit_submission_with_backend(direct("a"), backend)


# Hashes

RESOURCE = CompletionResource(
    correlation_id="t1",
    publication_id="p1",
    uri="agent://p1",
    origin_cwd="/w",
    summary="ok",
    outcome="completed",
)
INTENT = CompletionIntent(
    delivery_id="c24466dc37a671053b7d6c04c8ed9af528f7fd770722793afb1cb1a15686e7cd",
    dispatch_id="d-2",
    reservation_id="r-2",
    mode="single",
    kind="single",
    target=CompletionTarget(workspace_id="w", session_id="s"),
    reply_target="caller",
    outcome="completed",
    summary="ok",
    resources=(RESOURCE,),
    created_at=1_700_000_000_000,
    finalized_at=1_700_000_000_500,
    content_revision="9d4ee4ebae9856c792783a2d33ceb2140fd47ec685fe7be2a49ce0a7dfb7f840",
)


def test_both_hashes_match_those_of_javascript():
    assert compute_completion_delivery_id(INTENT) == INTENT.delivery_id
    assert compute_completion_intent_revision(INTENT) == INTENT.content_revision


def test_optional_fields_are_hashed_in_their_place_and_text_as_utf_8():
    intent = attrs.evolve(
        INTENT,
        delivery_id="id",
        summary='é🦊\u2028\n\0"',
        target=attrs.evolve(INTENT.target, correlation_id=""),
        resources=(attrs.evolve(RESOURCE, name="n", agent="a"),),
    )
    text = (
        '{"version":1,"deliveryId":"id","dispatchId":"d-2","reservationId":"r-2","mode":"single",'
        '"kind":"single","target":{"workspaceId":"w","sessionId":"s","correlationId":""},'
        '"replyTarget":"caller","outcome":"completed","summary":"é🦊\u2028\\n\\u0000\\"","resources":'
        '[{"correlationId":"t1","publicationId":"p1","uri":"agent://p1","originCwd":"/w","name":"n",'
        '"agent":"a","summary":"ok","outcome":"completed"}],"createdAt":1700000000000,'
        '"finalizedAt":1700000000500}'
    )
    assert compute_completion_intent_revision(intent) == hashlib.sha256(text.encode()).hexdigest()


def test_the_delivery_id_ignores_content_and_not_order():
    reworded = attrs.evolve(INTENT, summary="other", resources=(attrs.evolve(RESOURCE, summary="other"),))
    assert compute_completion_delivery_id(reworded) == INTENT.delivery_id
    pair = (RESOURCE, attrs.evolve(RESOURCE, publication_id="p2"))
    forwards, backwards = (attrs.evolve(INTENT, resources=order) for order in (pair, pair[::-1]))
    assert compute_completion_delivery_id(forwards) != compute_completion_delivery_id(backwards)
