"""The routes, through a real server on each loop."""

import json
import re
from contextlib import suppress
from http.client import HTTPResponse
from itertools import islice
from urllib.parse import quote

import attrs
import httpx
import pytest

from coordinator import Statistics
from coordinator.http.routes import ROUTES

from .servers import BOT, TOKEN, eventually, read_events, run_server

MESSAGE_BYTES = 2**20
BACKLOG = 3
AWKWARD_IDS = ["a/b", "/", "a%2Fb", "100%", "line\nbreak\r\n", "zoë 日本語 🙂", "a:b?c#d&e+f", "-", "\0"]


@pytest.fixture(scope="module")
def server(loop, tmp_path_factory):
    options = ["--handlers", loop, "--sinks", f"{BOT}:sinks", "--drain", "0"]
    options += ["--message-bytes", str(MESSAGE_BYTES), "--backlog", str(BACKLOG)]
    with run_server(tmp_path_factory.mktemp("routes"), *options) as server:
        server.connect()
        yield server
        server.process.terminate()
        assert server.wait() == 0
        assert "ERROR coordinator.http" not in server.log


@pytest.fixture
def client(server):
    return server.client


def send(client, session, message, **fields):
    response = client.post(f"/sessions/{session}/messages", json={"message": message, **fields})
    assert response.status_code == 202, response.text
    return response.json()["submission_id"]


def prompt(client, session, message, **fields):
    response = client.post(f"/sessions/{session}/prompt", json={"message": message, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def settlement_of(client, id):
    return client.get(f"/submissions/{id}/settlement").json()


def refused(response):
    return response.status_code, response.json()["error"]["code"]


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)["error"]["code"]


# Sending and waiting


def test_a_receipt_leads_to_the_settlement(client):
    response = client.post("/sessions/echo/receipt/messages", json={"message": "hello"})
    assert (response.status_code, response.json()["duplicate"]) == (202, False)
    submission = client.get(response.headers["Location"], params={"wait": 60}).json()
    assert submission["submission_id"] == response.json()["submission_id"]
    assert (submission["kind"], submission["status"]) == ("dispatch", "settled")
    assert submission["settlement"]["result"] == "hello"


def test_a_prompt_is_a_direct_submission_and_its_failure_is_a_settlement(client):
    settlement = prompt(client, "fail/1", "x")
    assert (settlement["outcome"], settlement["error"]["type"]) == ("failed", "KeyError")
    assert client.get(f"/submissions/{settlement['submission_id']}").json()["kind"] == "direct"


def test_the_whole_message_and_its_options_reach_the_handler(client):
    message = {"kind": "signal", "type": "tick", "data": {"n": [1.5, None]}, "attachments": [{"url": "u"}]}
    options = {"actor": {"name": "al"}, "initial_data": [1], "tenant": "acme"}
    result = prompt(client, "describe/whole", {"body": "b", **message}, **options)["result"]
    assert result == {**message, **options, "session": ["whole", "default"]}


def test_a_reply_goes_to_its_sink(client, tmp_path):
    path = tmp_path / "reply"
    send(client, "echo/sink", "hello", reply_to={"sink": "file", "target": str(path)})
    assert eventually(lambda: path.exists() and path.read_text()) == "hello"


def test_a_key_admits_once_from_the_header_or_the_body(client):
    path, header = "/sessions/echo/keys/messages", {"Idempotency-Key": "clé/1%".encode()}
    first = client.post(path, json={"message": "a"}, headers=header).json()
    assert client.post(path, json={"message": "a", "key": "clé/1%"}).json() == {**first, "duplicate": True}
    conflict = client.post(path, json={"message": "b"}, headers=header)
    assert refused(conflict) == (409, "conflict")
    assert conflict.json()["error"]["receipt"]["submission_id"] == first["submission_id"]
    assert refused(client.post(path, json={"message": "a", "key": "2"}, headers=header))[0] == 400


@pytest.mark.parametrize("values", [[b""], [b"\xff"], [b"k" * 257], [b"1", b"2"]])
def test_a_bad_key_is_refused_and_not_ignored(client, values):
    headers = [("Idempotency-Key", value) for value in values]
    response = client.post("/sessions/echo/bad-key/messages", json={"message": "a"}, headers=headers)
    assert refused(response) == (400, "invalid_input")


def test_a_wait_that_runs_out_shows_the_submission_as_it_stands(client):
    id = send(client, "echo/late", "x", delay=3600)
    submission = client.get(f"/submissions/{id}?wait=0.05").json()
    assert (submission["status"], submission["settlement"]) == ("delayed", None)


def test_a_client_that_leaves_a_prompt_aborts_nothing(server, client, tmp_path):
    body = json.dumps({"message": str(tmp_path / "go")}).encode()
    with server.request_by_hand("POST /sessions/hold/left/prompt", f"Content-Length: {len(body)}") as gone:
        gone.sendall(body)
        id = eventually(lambda: client.get("/sessions/hold/left/status").json()["submission_id"])
    (tmp_path / "go").touch()
    assert settlement_of(client, id)["outcome"] == "completed"


def test_a_full_backlog_says_to_retry(client):
    for _ in range(BACKLOG):
        send(client, "hold/full", "never")
        eventually(lambda: client.get("/sessions/hold/full/status").json()["state"] == "running")
    send(client, "hold/full", "never")
    response = client.post("/sessions/hold/full/messages", json={"message": "never"})
    assert (*refused(response), response.headers["Retry-After"]) == (429, "overloaded", "1")
    assert len(client.post("/sessions/hold/full/abort").json()["submission_ids"]) == BACKLOG + 1


def test_a_repeated_abort_spares_newer_work(client):
    def abort_session():
        return client.post("/sessions/hold/stop/abort", headers={"Idempotency-Key": "stop"}).json()

    first = send(client, "hold/stop", "never")
    assert abort_session() == {"submission_ids": [first]}
    assert settlement_of(client, first)["outcome"] == "aborted"
    second = send(client, "hold/stop", "never")
    assert abort_session() == {"submission_ids": [first]}
    assert client.get(f"/submissions/{second}").json()["abort_requested_at"] is None
    assert client.post(f"/submissions/{second}/abort").json() == {"requested": True}
    assert settlement_of(client, second)["outcome"] == "aborted"
    assert client.post(f"/submissions/{second}/abort").json() == {"requested": False}


def test_the_first_answer_wins(client):
    id = send(client, "ask/1", "may I?")
    (question,) = eventually(lambda: client.get("/sessions/ask/1/questions").json()["questions"])
    assert question["data"] == "may I?"
    assert client.get("/questions").json() == {"questions": [question]}
    assert client.get("/sessions/ask/2/questions").json() == {"questions": []}
    path = f"/questions/{question['id']}/answer"
    assert refused(client.post(path, json={})) == (400, "invalid_input")
    assert [client.post(path, json={"value": v}).status_code for v in ("yes", "yes", "no")] == [200, 200, 409]
    assert settlement_of(client, id)["result"] == "yes"


# History and events


def test_history_comes_in_pages(client):
    def offsets(query):
        return [e["offset"] for e in client.get(f"/sessions/echo/pages/history?{query}").json()["entries"]]

    for text in "abc":
        prompt(client, "echo/pages", text)
    assert offsets("") == [1, 2, 3, 4, 5, 6]
    assert offsets("limit=2") == [5, 6]
    assert offsets("after=1&limit=2") == [2, 3]
    assert offsets("before=5&kinds=input,note") == [1, 3]


def test_text_cannot_forge_an_event(client):
    ends = ["\n", "\r", "\r\n", "\u2028", "\x85", "\x0c"]
    text = "".join(f"{end}{end}id: 99{end}event: entry{end}data: 0{end}{end}" for end in ends)
    path = f"/sessions/echo/{quote(text[:40], safe='')}"
    with client.stream("GET", f"{path}/events") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        client.post(f"{path}/prompt", json={"message": text})
        events = {(kind, id): data["data"] for kind, id, data in islice(read_events(response), 3)}
    assert events.keys() == {("entry", "1"), ("delta", None), ("entry", "2")}
    assert events["entry", "1"]["body"] == events["delta", None] == events["entry", "2"]["result"] == text


def test_last_event_id_outranks_the_query(client):
    def first_id(query, headers):
        with client.stream("GET", f"/sessions/echo/resume/events{query}", headers=headers) as response:
            return next(read_events(response))[1]

    for text in "ab":
        prompt(client, "echo/resume", text)
    assert first_id("", {}) == "1"
    assert first_id("?after=1", {}) == "2"
    assert first_id("?after=1", {"Last-Event-ID": "3"}) == "4"
    assert refused(client.get("/sessions/echo/resume/events", headers={"Last-Event-ID": "x"}))[0] == 400


def test_metrics_cover_every_statistic(client):
    fractions = ("_seconds", "_seconds_sum")

    def read():
        lines = client.get("/metrics").text.splitlines()
        samples = (line.split() for line in lines if line[0] != "#")
        return {name: int(value) for name, value in samples if not name.split("{")[0].endswith(fractions)}

    before = read()
    prompt(client, "echo/metrics", "x")
    assert read()["coordinator_submissions_total"] == before["coordinator_submissions_total"] + 1
    names = {name.removeprefix("coordinator_").removesuffix("_total") for name in before}
    assert names >= attrs.fields_dict(Statistics).keys()


# Ids and bad input


@pytest.mark.parametrize("id", AWKWARD_IDS)
def test_any_id_survives_the_path_and_the_query(client, id):
    escaped = quote(id, safe="")
    response = client.post(f"/sessions/describe/{escaped}/prompt?name={escaped}", json={"message": "x"})
    assert response.json()["result"]["session"] == [id, id]
    assert (
        len(client.get("/sessions/describe/-/history", params={"id": id, "name": id}).json()["entries"]) == 2
    )


BAD_BODIES = {
    "lacks 'message'": b"",
    "not valid JSON": b'{"message": "a"',
    "must be a JSON object": b'["a"]',
    "unknown name 'kye'": b'{"message": "a", "kye": "1"}',
    "more than once": b'{"message": "a", "message": "b"}',
    "message must be a string": b'{"message": 7}',
    "body must be a str": b'{"message": {"body": 7}}',
    "unknown name 'actor'": b'{"message": {"body": "a", "actor": {}}}',
    "attachments must be a list": b'{"message": {"body": "a", "attachments": 1}}',
    "has NaN": b'{"message": "a", "delay": NaN}',
    "has -Infinity": b'{"message": "a", "initial_data": -Infinity}',
    "has inf": b'{"message": "a", "initial_data": 1e999}',
    "integer too long": b'{"message": "a", "initial_data": %s}' % (b"9" * 5000),
    "over 100 levels": b'{"message": "a", "initial_data": %s}' % (b"[" * 101 + b"]" * 101),
    "nested too deep": b"[" * 500_000,
    "not valid UTF-8": b'{"message": "\xe9"}',
    "lone surrogate": b'{"message": "a", "key": "\\ud800"}',
    "unknown name '\\ud800'": b'{"\\ud800": 1}',
    "true or false": b'{"message": "a", "join": "false"}',
    "number of seconds": b'{"message": "a", "delay": "5"}',
    "lacks 'target'": b'{"message": "a", "reply_to": {"sink": "file"}}',
    "no sink": b'{"message": "a", "reply_to": {"sink": "other", "target": 1}}',
}


@pytest.mark.parametrize("cause", BAD_BODIES)
def test_a_bad_body_is_refused_by_its_cause_and_stores_nothing(client, cause):
    response = client.post("/sessions/echo/bad/messages", content=BAD_BODIES[cause])
    assert refused(response) == (400, "invalid_input")
    assert cause in response.json()["error"]["message"]
    assert client.get("/sessions/echo/bad/history").json() == {"entries": []}


@pytest.mark.parametrize(
    ("line", "status", "code"),
    [
        ("GET /sessions/echo/a/history?limit=1001", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?after=-1", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?after=1&after=2", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?kinds=", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?kinds=x", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?nmae=x", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?name=%FF", 400, "invalid_input"),
        ("GET /sessions/echo/a/history?id=b", 400, "invalid_input"),
        ("GET /sessions/echo/%FF/history", 400, "invalid_input"),
        ("GET /sessions/echo//history", 400, "invalid_input"),
        ("GET /submissions/x?wait=nan", 400, "invalid_input"),
        ("GET /submissions/x", 404, "not_found"),
        ("GET /submissions/x?wait=60", 404, "not_found"),
        ("GET /submissions/%00/settlement", 404, "not_found"),
        ("POST /submissions/x/abort", 404, "not_found"),
        ("GET /sessions/echo/a/b/history", 404, "not_found"),
        ("GET /", 404, "not_found"),
        ("GET /sessions/echo/a/messages", 405, "method_not_allowed"),
    ],
)
def test_errors_are_json(client, line, status, code):
    assert refused(client.request(*line.split())) == (status, code)


def test_half_an_emoji_is_replaced_and_a_whole_one_kept(client):
    response = client.post("/sessions/echo/cut/prompt", content=rb'{"message": "\ud83d\ude00 \ud83d"}')
    assert response.json()["result"] == "😀 \ufffd"


def test_unknown_agents_and_questions_are_not_found(client):
    assert refused(client.post("/sessions/no/a/prompt", json={"message": "x"})) == (404, "unknown_agent")
    assert refused(client.post("/questions/no/answer", json={"value": 1})) == (404, "not_found")


def test_a_message_may_be_as_large_as_the_limit_and_no_larger(client):
    send(client, "describe/large", "x" * MESSAGE_BYTES)
    response = client.post("/sessions/describe/large/messages", json={"message": "x" * (MESSAGE_BYTES + 1)})
    assert refused(response) == (413, "too_large")


def test_a_declared_length_is_refused_before_any_of_the_body(server):
    with server.request_by_hand("POST /sessions/echo/a/messages", f"Content-Length: {2**40}") as connection:
        assert response_on(connection) == (413, "too_large")


def test_a_chunked_body_is_refused_before_its_end_and_its_connection_closed(server):
    with server.request_by_hand("POST /sessions/echo/a/messages", "Transfer-Encoding: chunked") as connection:
        with suppress(ConnectionError):
            connection.sendall(b"400\r\n%s\r\n" % (b"x" * 0x400) * 2048)
        assert response_on(connection) == (413, "too_large")
        with suppress(ConnectionError):
            assert connection.recv(1) == b""


def test_a_connection_that_fails_takes_no_other_with_it(server, client):
    with client.stream("GET", "/sessions/echo/bystander/events") as response:
        with server.request_by_hand("GET /health", "Content-Length: many") as malformed:
            assert malformed.recv(12) == b"HTTP/1.1 400"
        send(client, "echo/bystander", "still here")
        entry = next(data for kind, _, data in read_events(response) if kind == "entry")
        assert (entry["offset"], type(entry["at"])) == (1, int)


# The token


@pytest.mark.parametrize(
    "header",
    [None, "Bearer", f"Basic {TOKEN}", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer é", TOKEN],
)
def test_every_route_but_health_needs_the_token(client, header):
    headers = {} if header is None else {"Authorization": header.encode()}
    routes = [(operation.verb, operation.path) for operation in ROUTES]
    for method, pattern in [*routes, ("GET", "health/x"), ("GET", "x%2Fhealth")]:
        url = f"{client.base_url}/{re.sub('{[a-z_]+}', 'health', pattern)}"
        response = client.send(httpx.Request(method, url, headers=headers))
        if pattern == "health":
            assert response.status_code == 200
        else:
            assert (*refused(response), response.headers["WWW-Authenticate"]) == (
                401,
                "unauthorized",
                "Bearer",
            )


def test_a_schedule_is_set_listed_and_removed(client):
    path, fields = (
        "/sessions/echo/scheduled/schedules",
        {"message": "go", "cron": "0 8 1 1 *", "tz": "Europe/Berlin"},
    )
    made = client.put(f"{path}/a%2Fb", json=fields).json()
    assert (made["name"], made["tz"], made["skipped"]) == ("a/b", "Europe/Berlin", 0)
    once = client.put(f"{path}/once", json={"message": {"body": "go"}, "at": "2999-01-01T00:00:00Z"}).json()
    assert client.get(path).json()["schedules"] == [made, once]
    for name, read in ("a%2Fb", made), ("once", once):
        times = {field: read[field] for field in ("cron", "tz", "every", "at", "catch_up", "overlap")}
        assert client.put(f"{path}/{name}", json={"message": "go", **times}).json() == read
    after = {"after": json.dumps([made["session_key"], "a/b"]), "limit": 1}
    assert client.get("/schedules", params=after).json()["schedules"] == [once]
    assert [client.delete(f"{path}/once").json()["removed"] for _ in range(2)] == [True, False]
    assert "never fires" in client.put(f"{path}/x", json={"message": "go", "cron": "0 0 30 2 *"}).text


def test_a_message_may_say_when_it_is_for(client):
    for fields in {"at": "2001-01-01T00:00:00+02:00"}, {"at": 10**12}, {"interrupt": True, "priority": 3}:
        assert (
            client.post("/sessions/echo/timely/prompt", json={"message": "hi", **fields}).json()["outcome"]
            == "completed"
        )
    times = ["2001-01-01T00:00:00", 1_900_000_000, 1_900_000_000 * 10**6, 10**400, 1.9e12, True]
    for fields in *({"at": time} for time in times), {"interrupt": "no"}, {"priority": 101}:
        assert (
            client.post("/sessions/echo/timely/messages", json={"message": "hi", **fields}).status_code == 400
        )
