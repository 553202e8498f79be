"""The life of `coordinator serve`: open, listen, and drain at a signal."""

import ipaddress
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal

import anyio
import attrs

from .. import InvalidInput
from .app import create_app
from .server import open_server

logger = logging.getLogger("coordinator.http")


@attrs.define(kw_only=True, repr=False)
class Daemon:
    open_hub: Callable[[], AbstractAsyncContextManager[Any]]
    loop: Literal["trio", "asyncio"]
    host: str
    port: int
    token: str
    _stopping: anyio.Event | None = None
    """Set up once there is something to drain."""

    def run(self) -> None:
        try:
            anyio.run(self._run_until_signal, backend=self.loop)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _run_until_signal(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._serve, tasks.cancel_scope)
                async for _ in signals:
                    if self._stopping is None or self._stopping.is_set():
                        tasks.cancel_scope.cancel()
                    else:
                        self._stopping.set()

    async def _serve(self, whole: anyio.CancelScope) -> None:
        # The port is held only inside the lock, so a successor that waits for the lock finds it free.
        async with self.open_hub() as hub:
            with self._listen() as listener:
                async with open_server(create_app(hub, token=self.token), listener, self.loop):
                    self._stopping = anyio.Event()
                    _announce(listener)
                    await self._stopping.wait()
                    logger.info("draining; a second signal stops at once")
                    await hub.stop()
        logger.info("stopped")
        whole.cancel()

    def _listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise InvalidInput(f"cannot listen: {error.strerror}; choose another --host or --port") from None


def _announce(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        logger.warning("this is plain HTTP beyond loopback; put a proxy with TLS in front of it")
    logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
