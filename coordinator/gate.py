"""The bound on bytes that senders have handed over and that are not yet durable."""

from collections import deque

from coordinator_storage.future import Future


class Gate:
    """First come, first served. A request larger than the whole bound passes alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._line: deque[tuple[int, Future[None]]] = deque()

    def _fits(self, size: int) -> bool:
        return not self._used or self._used + size <= self._capacity

    async def enter(self, size: int) -> None:
        if not self._line and self._fits(size):
            self._used += size
            return
        turn: Future[None] = Future()
        self._line.append((size, turn))
        try:
            await turn.wait()
        except BaseException:
            was_let_in = turn.done
            turn.set()
            self.leave(size if was_let_in else 0)
            raise

    def leave(self, size: int) -> None:
        self._used -= size
        while self._line and (self._line[0][1].done or self._fits(self._line[0][0])):
            size, turn = self._line.popleft()
            if not turn.done:
                self._used += size
                turn.set()
