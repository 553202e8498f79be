"""A host for the failover tests: `daemon.py NAME URL`. It takes orders on stdin, and reports on stdout.

A message is `session:number`. The daemon named `first` holds each turn whose number is `HELD`, until
it is told to freeze. So those turns are ready to settle at the moment that it wakes.
"""

import math
import os
import signal
import sys

import trio

from coordinator import Agent, Unavailable, open_coordinator

HELD = "2"
LEASE = 4.0


async def main(name, url):
    thawed = trio.Event()

    async def tally(turn):
        if name == "first" and turn.message.body.endswith(f":{HELD}"):
            print("holding", flush=True)
            await thawed.wait()
        turn.state["seen"] = [*turn.state.get("seen", []), turn.message.body]
        return {"by": name, "seen": turn.state["seen"]}

    async def insist(call, *args, **options):
        while True:
            try:
                return await call(*args, **options)
            except Unavailable:
                print("unavailable", flush=True)
                await trio.sleep(0.05)

    print("waiting", flush=True)
    async with open_coordinator(
        url, agents=[Agent("tally", tally)], lease=LEASE, lock_timeout=math.inf
    ) as hub:
        print("open", flush=True)
        while order := (await trio.to_thread.run_sync(sys.stdin.readline)).strip():
            if order == "freeze":
                thawed.set()
                os.kill(os.getpid(), signal.SIGSTOP)
            elif order == "finish":
                await insist(hub.wait_idle)
                print("idle", flush=True)
            else:
                receipt = await insist(hub.session("tally", order.partition(":")[0]).send, order, key=order)
                print("accepted", order, receipt.submission_id, flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
