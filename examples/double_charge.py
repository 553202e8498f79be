"""The simulator finds a double charge in a careless handler, and passes the mended one.

python examples/double_charge.py
coordinator-sim run --seeds 0:200 examples.double_charge:scenario
"""

import trio

from coordinator import Agent, StepInterrupted, Turn
from coordinator_sim import SimulationFailed, World, crash_everywhere, effect, sweep


async def charge_card(order: str) -> str:
    await trio.sleep(0.1)  # The request travels to the bank...
    effect(f"charge {order}")
    await trio.sleep(0.1)  # ...and its answer travels back.
    return "paid"


async def careless(turn: Turn) -> str:
    """A crash after the charge, and before its result is recorded, runs the step again."""
    return await turn.step("charge", charge_card, turn.message.body)


async def mended(turn: Turn) -> str:
    try:
        return await turn.step("charge", charge_card, turn.message.body, once=True)
    except StepInterrupted:
        return "unknown: ask the bank"


async def scenario(world: World) -> None:
    for order in ("order-1", "order-2", "order-3"):
        settlement = await world.hub.session("shop", "alice").prompt(order)
        charges = world.effects[f"charge {order}"]
        assert settlement.outcome == "completed", settlement
        assert charges <= 1, f"{order} was charged {charges} times"
        assert charges == 1 or settlement.result != "paid", f"{order} counts as paid, and was never charged"


agents = [Agent("shop", mended)]


def main() -> None:
    try:
        sweep(scenario, agents=[Agent("shop", careless)], seeds=range(100))
    except SimulationFailed as failure:
        print(f"The careless handler: {failure}\n")
    else:
        raise SystemExit("The simulator missed the double charge.")
    seeds = sweep(scenario, agents=agents, seeds=range(100))
    print(f"The mended handler passes {seeds.runs} seeds, with {seeds.crashes} crashes,")
    points = crash_everywhere(scenario, agents=agents)
    print(f"and {points.runs} more runs, one for each place where it can crash.")


if __name__ == "__main__":
    main()
