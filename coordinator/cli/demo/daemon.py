"""The demo's daemon. It takes messages as lines of JSON on its input, and reports on its output."""

import ast
import json
import sys
import sysconfig
from collections import deque
from pathlib import Path
from typing import Any

import trio

from coordinator import Agent, Turn, open_coordinator

AGENT = "indexer"
LEASE_SECONDS = 3600

_LIBRARY = Path(sysconfig.get_path("stdlib"))
_FILES_OF_A_PACKAGE = 16
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def files_of(package: str) -> list[str]:
    paths = sorted((_LIBRARY / package).rglob("*.py"))[:_FILES_OF_A_PACKAGE]
    return [path.relative_to(_LIBRARY).as_posix() for path in paths]


def make_agent(pace_seconds: float) -> Agent:
    async def index(turn: Turn) -> dict[str, int]:
        """Count the definitions in a package's files, and in those of any package asked for meanwhile."""
        user, ran = turn.session.id, set()

        async def count_definitions(file: str) -> int:
            ran.add(file)
            report("running", user=user, file=file)
            await trio.sleep(pace_seconds)  # For the eye: parsing takes milliseconds.
            tree = ast.parse(await trio.Path(_LIBRARY, file).read_bytes())
            return sum(isinstance(node, _DEFINITIONS) for node in ast.walk(tree))

        report("started", user=user, attempt=turn.attempt)
        waiting, counts = deque(files_of(turn.message.body)), list[int]()
        while waiting:
            file = waiting.popleft()
            counts.append(await turn.step(file, count_definitions, file))
            report("indexed" if file in ran else "replayed", user=user, done=len(counts), left=len(waiting))
            for message in await turn.take():
                waiting += files_of(message.body)
                report("joined", user=user, package=message.body)
        report("finished", user=user, files=len(counts), definitions=sum(counts))
        return {"files": len(counts), "definitions": sum(counts)}

    return Agent(AGENT, index)


async def serve(database: str, pace_seconds: float) -> None:
    async with open_coordinator(database, agents=[make_agent(pace_seconds)], lease=LEASE_SECONDS) as hub:
        async for line in trio.wrap_file(sys.stdin):
            request: dict[str, Any] = json.loads(line)
            session = hub.session(AGENT, request["user"])
            receipt = await session.send(request["package"], key=request["package"])
            report(
                "acknowledged",
                **request,
                session_key=session.key,
                submission_id=receipt.submission_id,
                duplicate=receipt.duplicate,
            )
        await hub.wait_idle()


if __name__ == "__main__":
    trio.run(serve, sys.argv[1], float(sys.argv[2]))
