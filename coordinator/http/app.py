"""The ASGI app: it authorizes a request, reads it, and runs its route."""

from contextlib import AsyncExitStack

import attrs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import Coordinator, InvalidInput
from .requests import read_body, read_path, read_query
from .responses import refusal
from .routes import Call, find_route
from .tokens import authorize, check_token

_ENVELOPE_BYTES = 64 * 2**10  # Room for the JSON and the options around a message of the largest size.


def create_app(hub: Coordinator, *, token: str, max_body_bytes: int | None = None) -> ASGIApp:
    """An ASGI app over an open coordinator, to serve or to mount on the coordinator's own loop.

    Every route but `/health` needs `token` as a bearer token. `max_body_bytes` defaults to a little
    over `hub.limits.message_bytes`.
    """
    if max_body_bytes is None:
        max_body_bytes = hub.limits.message_bytes + _ENVELOPE_BYTES
    if not isinstance(max_body_bytes, int) or max_body_bytes < 1:
        raise InvalidInput(f"max_body_bytes must be a positive integer, not {max_body_bytes!r:.60}")
    return _App(hub, check_token(token, "the token"), max_body_bytes)


@attrs.frozen(eq=False, repr=False)
class _App:
    hub: Coordinator
    token: str
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # An empty router completes a lifespan, and declines a WebSocket.
            await Router()(scope, receive, send)
            return
        async with AsyncExitStack() as exits:
            try:
                response = await self._respond(Request(scope, receive), exits)
            except ClientDisconnect:
                return
            except Exception as error:
                response = refusal(error)
            await response(scope, receive, send)

    async def _respond(self, request: Request, exits: AsyncExitStack) -> Response:
        segments = read_path(request.scope)
        is_public = segments == ["health"]
        if not is_public:
            authorize(request, self.token)
        body = await read_body(request, 0 if is_public else self.max_body_bytes)
        operation, ids, parameters = find_route(request.method, segments)
        query = read_query(request.scope, parameters)
        return await operation(
            Call(hub=self.hub, request=request, ids=ids, query=query, body=body, exits=exits)
        )
