"""A network between a client and the test server, which can lose what it carries.

It works on whole chunks of the stream, and neither reorders nor corrupts them.
"""

import socket
import tempfile
import threading
from contextlib import suppress


class Relay:
    """Each `*_at` is some bytes, and its fault strikes the first connection whose client sends them."""

    def __init__(self, server):
        self.drop_request_at = None
        self.drop_answer_at = None
        self.stall_at = None
        """The server gets all that came before those bytes, and then nothing, not even a close."""
        self.is_silent = False
        self.struck = threading.Event()
        self.requests = 0
        self._server = server
        self._folder = tempfile.TemporaryDirectory(prefix="relay-")
        self._listener = socket.socket(socket.AF_UNIX)
        self._sockets = [self._listener]

    def __enter__(self):
        self._listener.bind(f"{self._folder.name}/{self._server.socket.name}")
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(*self._sockets)
        for end in self._sockets:
            end.close()
        self._folder.cleanup()

    def reroute(self, url):
        return url.replace(str(self._server.folder), self._folder.name)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.socket(socket.AF_UNIX)
                self._sockets += [client, server]
                server.connect(str(self._server.socket))
                loses_answer = threading.Event()
                for carry in (self._carry_requests, self._carry_answers):
                    threading.Thread(target=carry, args=(client, server, loses_answer), daemon=True).start()

    def _strikes(self, fault, data):
        trigger = getattr(self, fault)
        if trigger is None or trigger not in data:
            return None
        setattr(self, fault, None)
        self.struck.set()
        return trigger

    def _carry_requests(self, client, server, loses_answer):
        with suppress(OSError):
            while (data := client.recv(2**20)) and not self._strikes("drop_request_at", data):
                self.requests += 1
                if trigger := self._strikes("stall_at", data):
                    server.sendall(data.partition(trigger)[0])
                    return
                if self._strikes("drop_answer_at", data):
                    loses_answer.set()
                if not self.is_silent:
                    server.sendall(data)
        _hang_up(client, server)

    def _carry_answers(self, client, server, loses_answer):
        with suppress(OSError):
            while (data := server.recv(2**20)) and not loses_answer.is_set():
                client.sendall(data)
        _hang_up(client, server)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
