"""From a request to the arguments of its operation, and from the result to a response."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cache
from typing import Any, TypeAlias

import anyio
import attrs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from coordinator_storage.errors import InvalidInput
from coordinator_storage.values import Limits

from ..hub import Coordinator
from ..protocol.arguments import check_object, parse_seconds
from ..protocol.operations import Operation
from ..session import Session
from ..traces import from_headers, trace_id_of
from .reach import Reach
from .requests import parse_json, read_header, read_query
from .responses import NoContent, Reply, reply_with_list, wait_for_disconnect

Handler: TypeAlias = Callable[..., Awaitable[object]]
"""It is given the `Call`, and then its arguments."""

_LEAST_WAIT_SECONDS = 0.1
"""Even what is there already takes a moment to read."""


@cache
def names_in_query(operation: Operation) -> list[str]:
    names = ["name"] * operation.is_of_session + operation.placeholders[::-1]
    for name, parameter in () if operation.has_body else operation.options.items():
        names += [name, f"no_{name}"] if parameter.tells_none_from_absent else [name]
    return names + ["wait"] * (operation.waits and operation.verb == "GET")


@attrs.define(kw_only=True)
class Call:
    """An authorized request that has been read. `ids` are what stands at its route's placeholders."""

    hub: Coordinator
    reach: Reach
    operation: Operation
    request: Request
    ids: list[str]
    body: bytearray
    limits: Limits | None
    """Those that the body is held to before it is parsed."""
    exits: AsyncExitStack
    """Closed once the response has been sent."""
    is_on_own_server: bool
    _query: dict[str, str] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._query = read_query(self.request.scope, names_in_query(self.operation))
        for place, name in enumerate(self.operation.placeholders):
            if name in self._query:
                if self.ids[place] != "-":
                    raise InvalidInput(
                        f"the {name} is in both the path and the query; with ?{name}=, put - in the path"
                    )
                self.ids[place] = self._query[name]

    @property
    def session(self) -> Session:
        return self.hub.session(self.ids[0], self.ids[1], self._query.get("name", "default"))

    async def invoke(self, *args: object, **arguments: Any) -> Any:
        """Call the hub's own method."""
        owner = self.session if self.operation.is_of_session else self.hub
        return await self.operation.bind(owner)(*args, **arguments)

    def in_callers_trace(self) -> AbstractContextManager[object]:
        """A host's middleware may have continued the trace already, and then its span is the nearer parent.

        Our own server has none. What is current there is left over from where the coordinator was opened.
        """
        if (tracer := self.hub._tracer()) is None:
            return nullcontext()
        parents, states = map(self.request.headers.getlist, ("traceparent", "tracestate"))
        sent = from_headers(parents[0], ",".join(states)) if len(parents) == 1 else None
        if self.is_on_own_server or (sent is not None and trace_id_of(sent) != trace_id_of(tracer.current())):
            return tracer.continuing(sent)
        return nullcontext()

    # Arguments

    def _arguments(self) -> dict[str, Any]:
        operation = self.operation
        arguments = dict(zip(operation.in_path, self.ids[2 * operation.is_of_session :], strict=True))
        return arguments | (self._from_body() if operation.has_body else self._from_query())

    def _from_body(self) -> dict[str, Any]:
        options = self.operation.options
        fields = parse_json(self.body, self.limits) if self.body else {}
        if self.operation.is_lenient and isinstance(fields, dict):
            fields = {name: fields[name] for name in options if name in fields}
        check_object(
            fields,
            "the request's body",
            required=self.operation.required_options,
            optional=self.operation.other_options,
        )
        if "key" in options and (in_header := read_header(self.request, "Idempotency-Key")) is not None:
            if fields.get("key") not in (None, in_header):
                raise InvalidInput("Idempotency-Key differs from the body's key; send only one of them")
            fields["key"] = in_header
        return {name: options[name].kind.decode(value, name) for name, value in fields.items()}

    def _from_query(self) -> dict[str, Any]:
        if self.operation.verb == "DELETE" and self.body:
            check_object(parse_json(self.body, self.limits), "the request's body")
        arguments: dict[str, Any] = {}
        for name, parameter in self.operation.options.items():
            if f"no_{name}" in self._query:
                if name in self._query or self._query[f"no_{name}"] != "true":
                    raise InvalidInput(f"write either {name}=... or no_{name}=true")
                arguments[name] = None
            elif name in self._query:
                arguments[name] = parameter.kind.decode_text(self._query[name], name)
        return arguments

    # Answering

    async def answer(self, handler: Handler) -> Response:
        operation, arguments = self.operation, self._arguments()
        if not operation.waits:
            return await self._reply(await handler(self, **arguments))
        seconds = parse_seconds(self._query["wait"], "wait") if "wait" in self._query else math.inf
        with anyio.move_on_after(max(seconds, _LEAST_WAIT_SECONDS)):
            async with self.while_connected():
                result = await handler(self, **arguments)
            return await self._reply(result)
        return NoContent()

    async def _reply(self, result: object) -> Response:
        field, status = self.operation.field, self.operation.status
        if isinstance(result, Response):
            return result
        if field is None:
            return Reply({} if result is None else result, status)
        if isinstance(result, list):
            return await reply_with_list(field, result, status)
        return Reply({field: result}, status)

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """End a long wait when its client leaves. The work that it waited for goes on."""

        async def cancel_at_disconnect() -> None:
            await wait_for_disconnect(self.request.receive)
            tasks.cancel_scope.cancel()

        # Raised through the group, an error would come out wrapped, perhaps along with a cancellation.
        error: Exception | None = ClientDisconnect()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_at_disconnect)
            try:
                yield
                error = None
            except Exception as raised:
                error = raised
            tasks.cancel_scope.cancel()
        if error is not None:
            raise error
