"""One request to the console: its guards, its route, and the page that says what went wrong.

Every route is one segment below `/console/`, with its ids in the query, where no client or proxy folds
them. So every link is relative, and holds under any mount point.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import urlencode

import attrs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from coordinator_storage import errors
from coordinator_storage.environment import Environment
from coordinator_storage.journal import Journal
from coordinator_storage.loops import runs_on_trio

from ..hub import Coordinator
from ..protocol.sockets import nobody_listens
from . import guard
from .actions import ACTIONS, Act
from .fields import Fields, read_form
from .live import stream_session
from .pages import PAGES, read_page
from .rendering import render, static_file

logger = logging.getLogger("coordinator.console")

Inspect: TypeAlias = Callable[[Callable[[Journal], Awaitable[Any]]], Awaitable[Any]]
"""Calls a function with a journal to read. It is awaited in a trio task."""

_READING = ("GET", "HEAD")
_SMALL_FORM_BYTES = 2**14
_TROUBLES: dict[type[Exception], tuple[int, str]] = {
    errors.TooLarge: (413, "That is too large"),
    errors.InvalidInput: (400, "That cannot be used"),
    errors.NotFound: (404, "Not found"),
    errors.UnknownAgent: (404, "Not found"),
    errors.Conflict: (409, "That cannot be done now"),
    errors.Busy: (409, "That cannot be done now"),
    errors.Overloaded: (429, "The backlog is full"),
    errors.CoordinatorError: (503, "The coordinator cannot be reached"),
}


@attrs.frozen(eq=False, repr=False)
class Console:
    inspect: Inspect
    hub: Coordinator | None
    """With none, or while it has no owner, the console only reads."""
    token: str | None
    """With none, nobody can sign in, and only a request that `is_authorized` is served."""

    async def respond(
        self, request: Request, segments: list[str], exits: AsyncExitStack, *, is_authorized: bool
    ) -> Response:
        """`segments` are those after `console`. `exits` must stay open until the response has been sent."""
        try:
            response = await self._route(request, segments, exits, is_authorized)
        except ClientDisconnect:
            raise
        except Exception as error:
            kind = next((kind for kind in _TROUBLES if isinstance(error, kind)), None)
            if kind is None:
                logger.error("a page of the console failed", exc_info=error)
            status, title = _TROUBLES[kind] if kind else (500, "The console failed")
            text = str(error) if kind else "see the server's log; `coordinator check` finds damaged rows"
            response = await _notice(request, status, title, text, root="../" * (len(segments) - 1))
        if request.method not in _READING and response.status_code not in (200, 428):
            response.headers["Connection"] = "close"  # Its body may be unread.
        response.headers.update(guard.HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    async def _route(
        self, request: Request, segments: list[str], exits: AsyncExitStack, is_authorized: bool
    ) -> Response:
        if request.method in _READING:  # A server keeps a connection only once its request has been read.
            await read_form(request, 0)
        name, query = "/".join(segments), Fields(request.scope["query_string"])
        is_action = name in (*ACTIONS, "sign-in", "sign-out")
        if request.method not in (allowed := ("POST",) if is_action else _READING):
            response = await _notice(request, 405, "Not allowed", f"this address takes {allowed[0]}")
            response.headers["Allow"] = ", ".join(allowed)
            return response
        if not segments:
            return _go_to(f"console/?{urlencode(request.query_params)}".removesuffix("?"))
        if len(segments) == 2 and segments[0] == "static":
            return static_file(segments[1])
        if not (is_action or name in (*PAGES, "events")):
            raise errors.NotFound(f"the console has no page {name!r:.60}")
        if is_action and not guard.is_from_own_origin(request):
            return await _notice(request, 403, "Refused", "an action must come from the console's own pages")
        if (answer := await self._admit(request, name, query, is_authorized)) is not None:
            return answer
        if is_action:
            return await self._act(request, name, query)
        if name == "events":
            return await stream_session(self._owner(), query.need("key"), exits)
        can_act = self.hub is not None and self.hub.statistics().available
        template, values = await self._read(partial(read_page, name, query, self.hub if can_act else None))
        return await render(template, **values, can_act=can_act, can_sign_out=not is_authorized)

    async def _admit(
        self, request: Request, name: str, query: Fields, is_authorized: bool
    ) -> Response | None:
        """Return the answer, unless the request may go on to its route."""
        if self.token is None:
            if is_authorized and name not in ("sign-in", "sign-out"):
                return None
            return await _notice(request, 403, "Refused", "the host of this console decides who may use it")
        now, offered, back = Environment().now_ms(), None, "./"
        if name == "sign-out":
            guard.sign_out(response := _go_to(back), request, self.token)
            return response
        if name == "sign-in":
            offered = (await read_form(request, _SMALL_FORM_BYTES)).get("token") or ""
            page, _, rest = (query.get("then") or "").partition("?")
            back = f"./{page}?{rest}".removesuffix("?") if page in PAGES else back
        elif name == "":
            offered = query.get("token")
        if offered is not None and guard.is_token(offered, self.token):
            guard.sign_in(response := _go_to(back), request, self.token, now)
            return response
        if offered is None and (is_authorized or guard.is_signed_in(request, self.token, now)):
            return None
        if name not in (*PAGES, "sign-in"):
            return await _notice(request, 401, "Signed out", "you are not signed in; reload the page")
        then = back[2:] if offered is not None else f"{name}?{request.scope['query_string'].decode()}"
        return await render("sign-in.html", 401, then=then, was_wrong=offered is not None)

    def _owner(self) -> Coordinator:
        """A client's call would wait for an owner to come, and a person wants to be told."""
        if self.hub is None or not self.hub.statistics().available:
            raise errors.Unavailable(f"nothing was done, as {nobody_listens('the database')}")
        return self.hub

    @runs_on_trio
    async def _read(self, read: Callable[[Journal], Awaitable[Any]]) -> Any:
        return await self.inspect(read)

    async def _act(self, request: Request, name: str, query: Fields) -> Response:
        hub, action = self._owner(), ACTIONS[name]
        # Percent-encoding can triple a message.
        form = await read_form(request, 3 * hub.limits.message_bytes + _SMALL_FORM_BYTES)
        if action.ask is not None and form.get("confirmed") is None:
            title, text = action.ask(query)
            return await _notice(request, 428, title, text, verb=name.capitalize())
        done = await action.run(Act(hub, self._read, query, form))
        return await _notice(request, 200, "Done", done.text, location=done.location)


def _go_to(address: str) -> Response:
    return RedirectResponse(address, 303)


async def _notice(request: Request, status: int, title: str, text: str, **more: str | None) -> Response:
    """Our script asks for JSON. A browser without it gets a page."""
    text = text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")
    if request.headers.get("Accept") == "application/json":
        text = text.encode(errors="backslashreplace").decode()
        return JSONResponse({"title": title, "text": text, **more}, status)
    return await render(
        "notice.html", status, title=title, text=text, **{"verb": None, "location": None} | more
    )
