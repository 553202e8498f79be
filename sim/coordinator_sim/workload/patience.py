"""What a client does about a refusal that will pass."""

from coordinator import Busy, Session

from ..clock import sleep


async def delete_when_idle(session: Session) -> None:
    seconds = 0.05
    while True:
        try:
            return await session.delete()
        except Busy:
            await sleep(seconds)
            seconds *= 2
