"""`coordinator console`."""

import os
import secrets
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import click
import trio

from coordinator_storage import open_store

from .. import CoordinatorError, InvalidInput, connect
from .refusals import reporting
from .terminal import inert

_ACTION_SECONDS = 10.0

port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The console's port. By default, a free one."
)


@asynccontextmanager
async def open_console(database: str, namespace: str | None, port: int) -> AsyncIterator[str]:
    """Serve the console on loopback, and yield the link that signs in."""
    from ..http.listening import TcpAddress, url_of  # noqa: I001 (it names the extra, if that is missing)
    from ..console.app import Console
    from ..console.standalone import Standalone
    from ..http.server import Server

    async with AsyncExitStack() as exits:
        store = await exits.enter_async_context(open_store(database, read_only=True, namespace=namespace))

        async def inspect(read: Callable[[Any], Awaitable[Any]]) -> Any:
            return await read(await store._source())

        hub, owners_token = None, os.environ.get("COORDINATOR_TOKEN")
        try:
            owner = connect(database, timeout=_ACTION_SECONDS, token=owners_token, namespace=namespace)
            hub = await exits.enter_async_context(owner)
        except InvalidInput as error:
            click.echo(f"The console can only read: {inert(error)}", err=True)
        address = TcpAddress("127.0.0.1", port, secrets.token_urlsafe(), "choose another --port")
        listener = exits.enter_context(address.bind())
        link = f"{url_of(*listener.getsockname())}/console/?token={address.token}"
        nursery = await exits.enter_async_context(trio.open_nursery())
        nursery.start_soon(Server(Standalone(Console(inspect, hub, address.token)), listener).run)
        yield link
        nursery.cancel_scope.cancel()


def run_until_signal(serve: Callable[[], Awaitable[None]]) -> None:
    async def run() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve)
                await anext(signals)
                nursery.cancel_scope.cancel()

    with reporting(CoordinatorError, ModuleNotFoundError, click.ClickException):
        trio.run(run)


@click.command()
@click.argument("database")
@click.option("--namespace", metavar="NAME", help="The namespace, if DATABASE is a postgresql:// URL.")
@port_option
def console(database: str, namespace: str | None, port: int) -> None:
    """Serve a web console on loopback, and print a link that signs you in.

    It reads with no owner running, and acts through the owner if that listens. For an owner of Postgres on
    another machine, set $COORDINATOR_TOKEN to its token.
    """
    if database == ":memory:":
        raise click.ClickException('":memory:" is private to its process; name a file or a URL')

    async def serve() -> None:
        async with open_console(database, namespace, port) as link:
            click.echo(link)
            click.echo("Open that link to sign in. Ctrl-C stops the console.", err=True)
            await trio.sleep_forever()

    run_until_signal(serve)
