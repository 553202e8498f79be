"""Storing each piece of a graph's state once, however many checkpoints hold it.

Every checkpoint has the whole chat, and so may each `Send` and each subgraph. So a large value is kept under
its digest, and a list is a chain in which each link is `[the link before it, an item]`. A list that has
grown by one item then costs one link, wherever it turns up.

In a *packed* value, `[digest]` stands for a piece. No other list but the empty one is left.
"""

import json
from base64 import b64encode
from hashlib import blake2b

from coordinator_storage.values import Json

from ... import ReplayMismatch

_SMALLEST_PIECE = 160
"""In characters. Anything shorter is cheaper to repeat."""

_text_of = json.JSONEncoder(separators=(",", ":")).encode


class Pieces:
    def __init__(self) -> None:
        self._stored: dict[str, Json] = {}
        self._known: set[str] = set()
        """Those that are stored, or on their way."""

    def add(self, pieces: dict[str, Json]) -> None:
        self._stored.update(pieces)
        self._known.update(pieces)

    def pack(self, value: Json, new: dict[str, Json]) -> Json:
        """Puts the new pieces in `new`. They must be stored before anything that is packed later."""
        if isinstance(value, list):
            last = None
            for item in value:
                link = [last, self.pack(item, new)]
                last = self._keep(link, _text_of(link), new)
            return [] if last is None else [last]
        if isinstance(value, dict):
            value = {key: self.pack(item, new) for key, item in value.items()}
        elif not isinstance(value, str):
            return value
        text = _text_of(value)
        return value if len(text) < _SMALLEST_PIECE else [self._keep(value, text, new)]

    def _keep(self, piece: Json, text: str, new: dict[str, Json]) -> str:
        digest = b64encode(blake2b(text.encode(), digest_size=15).digest()).decode()
        if digest not in self._known:
            self._known.add(digest)
            new[digest] = piece
        return digest

    def unpack(self, packed: Json) -> Json:
        if isinstance(packed, dict):
            return {key: self.unpack(item) for key, item in packed.items()}
        if not isinstance(packed, list) or not packed:
            return packed
        if not isinstance(piece := self._get(packed[0]), list):
            return self.unpack(piece)
        items = [piece[1]]
        while piece[0] is not None:
            piece = self._get(piece[0])
            items.append(piece[1])
        return [self.unpack(item) for item in reversed(items)]

    def _get(self, digest: str) -> Json:
        if digest not in self._stored:
            raise ReplayMismatch(
                'the graph began with other memories in an earlier attempt; leave turn.state["langgraph"] '
                "as it was then"
            )
        return self._stored[digest]
