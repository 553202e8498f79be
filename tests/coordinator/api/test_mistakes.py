"""What a newcomer gets wrong is named, with what to do about it."""

import pytest

from coordinator import Agent, InvalidInput, Route, Sink


async def echo(text):
    return text


async def test_a_plain_sink_has_its_effect_once_and_says_why_it_is_dead(open_hub):
    sent = []

    async def chat(turn):
        return "hi"

    async with open_hub(chat, sinks=[Sink("im", sent.append)]) as hub:
        await hub.session("chat", "alice").send("go", reply_to=Route("im", 1))
        await hub.wait_idle()
        (dead,) = await hub.outbox.dead()
    assert len(sent) == 1
    assert "must be async functions" in dead.reason


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda turn: turn.step("s", len, "text"), "must be async functions"),
        (lambda turn: turn.step("s", echo("text")), "not fn(*args)"),
        (lambda turn: turn.step(echo, "text"), "the name of a step"),
        (lambda turn: "a plain handler", "must be async functions"),
    ],
)
async def test_a_mistake_in_a_handler_fails_it_with_advice(open_hub, mistake, advice):
    async with open_hub(Agent("chat", mistake)) as hub:
        assert advice in (await hub.session("chat", "alice").prompt("go")).error.message


async def test_a_forgotten_await_is_named(open_hub):
    pending = echo("text")

    async def chat(turn):
        return pending

    async with open_hub(chat) as hub:
        assert "await it" in (await hub.session("chat", "alice").prompt("go")).error.message
    pending.close()


def test_a_handler_that_yields_is_pointed_to_emit():
    async def chat(turn):
        yield "token"

    with pytest.raises(InvalidInput, match=r"turn\.emit"):
        Agent("chat", chat)


async def test_a_handler_that_changes_its_actor_changes_no_other_message(open_hub):
    async def chat(turn):
        return turn.message.actor.pop("user", None)

    async with open_hub(chat) as hub:
        receipts = await hub.session("chat", "alice").send_many(["one", "two"], actor={"user": "ann"})
        assert [(await hub.wait(r.submission_id)).result for r in receipts] == ["ann", "ann"]
