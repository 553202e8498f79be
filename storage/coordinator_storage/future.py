"""A result that one task waits for, and that plain callbacks deliver."""

from typing import Generic, TypeVar

from trio.lowlevel import Abort, Task, current_task, enable_ki_protection, reschedule, wait_task_rescheduled

T = TypeVar("T")


def _keep_waiting(_: object) -> Abort:
    return Abort.FAILED


class Future(Generic[T]):
    """The first `set` or `fail` counts. Lighter than an event, as every turn makes several."""

    __slots__ = ("_error", "_task", "_value", "done")

    def __init__(self) -> None:
        self.done = False
        self._task: Task | None = None
        self._value: T | None = None
        self._error: BaseException | None = None

    @enable_ki_protection
    def set(self, value: T | None = None) -> None:
        if not self.done:
            self.done = True
            self._value = value
            if self._task is not None:
                reschedule(self._task)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error = error
            self.set()

    @enable_ki_protection
    async def wait(self, *, shield: bool = False) -> T:
        """Return the result. This is no checkpoint if the result is there already."""
        if not self.done:
            self._task = current_task()
            await wait_task_rescheduled(_keep_waiting if shield else self._give_up)
        if self._error is not None:
            raise self._error
        return self._value  # type: ignore[return-value]

    def _give_up(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED
