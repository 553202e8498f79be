"""From what a user names to where its owner listens now. Looking creates no database, and locks none."""

import math
import os
import socket
import time
from typing import NamedTuple, Protocol

import httpx

from coordinator_storage.codec import from_text
from coordinator_storage.errors import InvalidInput, Unavailable
from coordinator_storage.journal.opening import Database, check_database, is_postgres

from ..protocol.sockets import LONGEST_ADDRESS_BYTES, Listener, beside, link_to, nobody_listens
from ..protocol.tokens import check_token

_ON_A_SOCKET = httpx.URL("http://coordinator/")
_BETWEEN_LOOKS_SECONDS = 0.1
_LONGEST_LOOK_SECONDS = 10.0


class Endpoint(NamedTuple):
    url: httpx.URL
    """Its path ends in a slash."""
    socket: str | None = None
    token: str | None = None


class Finder(Protocol):
    name: str
    """For errors. It holds no secret."""
    blocks: bool
    database: tuple[str, str | None] | None
    """With its namespace, unless only a server is known."""

    def find(self) -> Endpoint:
        """Raises `Unavailable` if there is nowhere to try."""


def _on_socket(path: str, uid: int, name: str) -> Endpoint:
    """`uid` is the database's user. In a folder that others can write to, anyone might have made the file."""
    try:
        found = os.stat(path)
    except PermissionError:
        found = None
    except OSError:
        raise nobody_listens(name) from None
    # `access` also says no if the socket has just been removed, so it is asked only about another user's.
    if found is None or not (os.geteuid() in (0, found.st_uid) or os.access(path, os.W_OK)):
        raise InvalidInput(f"only the user of {name}, whose id is {uid}, may connect to its owner")
    if found.st_uid not in (uid, os.geteuid()):
        raise InvalidInput(f"{path} does not belong to the user of {name}; remove it")
    is_long = len(os.fsencode(path)) > LONGEST_ADDRESS_BYTES
    try:
        return Endpoint(_ON_A_SOCKET, str(link_to(path)) if is_long else path)
    except OSError as error:
        raise InvalidInput(
            f"the path of {name} is too long for a socket, and no link can be made: {error}"
        ) from None


class _AtUrl:
    blocks = False
    database: tuple[str, str | None] | None = None

    def __init__(self, text: str, token: str | None) -> None:
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, UnicodeError):
            url = httpx.URL()
        if not url.host or url.userinfo or url.query or url.fragment or not 0 < (url.port or 1) < 2**16:
            raise InvalidInput(
                "a server's URL looks like https://host:8000/prefix; for its token, pass token="
            )
        if token is None:
            raise InvalidInput("a server at an http:// or https:// URL needs its token; pass token=")
        self.name = str(url)
        self._endpoint = Endpoint(url.copy_with(raw_path=url.raw_path.rstrip(b"/") + b"/"), token=token)

    def find(self) -> Endpoint:
        return self._endpoint


class _BesideFile:
    blocks = False

    def __init__(self, path: str) -> None:
        self.name = path
        self._path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        self.database: tuple[str, str | None] | None = self._path, None

    def find(self) -> Endpoint:
        try:
            uid = os.stat(self._path).st_uid
        except PermissionError:
            raise InvalidInput(f"this user may not open the folder of {self.name}") from None
        except OSError:
            raise Unavailable(f"there is no database at {self.name}, and {nobody_listens('it')}") from None
        return _on_socket(beside(self._path), uid, self.name)


class _InPostgres:
    """When an owner dies, every call in flight looks at once. One asks, and the rest try again soon.

    They must not go back to the last owner meanwhile: if it is frozen, that would use up their time. None of
    this needs a lock, which a fork could leave held; a child only has to ask for itself.
    """

    blocks = True

    def __init__(self, url: str, namespace: str | None, token: str | None) -> None:
        from coordinator_storage.journal.postgres.address import parse_address

        self._address = parse_address(url, namespace)
        self.name = str(self._address)
        self.database: tuple[str, str | None] | None = url, namespace
        self._token = token
        self._next_look = -math.inf
        self._looker_pid = os.getpid()
        self._unknown = f"{self.name} has not yet said where its owner listens"
        self._found: Listener | str = self._unknown

    def find(self) -> Endpoint:
        if (now := time.monotonic()) >= self._next_look or self._looker_pid != os.getpid():
            self._next_look, self._looker_pid = now + _LONGEST_LOOK_SECONDS, os.getpid()
            if isinstance(self._found, Listener):
                self._found = self._unknown
            try:
                self._found = self._look()
            finally:
                self._next_look = time.monotonic() + _BETWEEN_LOOKS_SECONDS
        if isinstance(found := self._found, str):
            raise Unavailable(found)
        is_here = found.host == socket.gethostname()
        if found.url is not None and self._token is not None:
            if not (is_here and os.access(found.socket, os.W_OK)):
                return Endpoint(httpx.URL(found.url), token=self._token)
        elif not is_here:
            lack = "it needs its token, so pass token=" if found.url else "open it with listen= and token="
            raise Unavailable(f"the owner of {self.name} is on another machine, {found.host}; {lack}")
        return _on_socket(found.socket, found.uid, self.name)

    def _look(self) -> Listener | str:
        from coordinator_storage.journal.postgres.listener import read_listener

        try:
            text = read_listener(self._address)
        except Unavailable as error:
            return str(error)
        return str(nobody_listens(self.name)) if text is None else from_text(text, Listener)


def is_server_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def finder_for(target: Database, namespace: str | None, token: str | None) -> Finder:
    token = None if token is None else check_token(token, "the token")
    if isinstance(target, str) and is_server_url(target):
        if namespace is not None:
            raise InvalidInput("namespace is for Postgres; a server has one database")
        return _AtUrl(target, token)
    if (name := check_database(target, namespace)) == ":memory:":
        raise InvalidInput('":memory:" is private to its process; name a file or a URL')
    if os.name != "posix":
        raise InvalidInput("this system has no Unix sockets; run `coordinator serve`, and connect to its URL")
    return _InPostgres(name, namespace, token) if is_postgres(name) else _BesideFile(name)
