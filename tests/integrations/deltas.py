"""What a watcher is shown of one turn."""

from coordinator import Delta


async def deltas_of(session, message="go"):
    async with session.watch() as events:
        await session.send(message)
        seen = []
        async for event in events:
            if isinstance(event, Delta):
                seen.append(event.data)
            elif getattr(event, "kind", None) == "settlement":
                break
    return seen
