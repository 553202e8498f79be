"""Templates and static files, as responses."""

import hashlib
import json
import secrets
from functools import cache
from pathlib import Path
from typing import Any

import anyio
import jinja2
from starlette.responses import HTMLResponse, Response

from coordinator_storage.errors import NotFound

from . import wording

_FOLDER = Path(__file__).parent
_PIECES_AT_A_TIME = 300
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


@cache
def _content(name: str) -> bytes:
    return (_FOLDER / "static" / name).read_bytes()


@cache
def _static_address(name: str) -> str:
    return f"static/{name}?{hashlib.sha256(_content(name)).hexdigest()[:8]}"


def static_file(name: str) -> Response:
    if name not in _STATIC:
        raise NotFound(f"the console has no file {name!r:.60}")
    return Response(_content(name), headers={"Cache-Control": "max-age=86400"}, media_type=_STATIC[name])


def _finalize(value: object) -> object:
    """Every value that a template prints comes through here, before it is escaped. Markup is our own."""
    return wording.legible(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (
        "anchor brief choices_for counted duration in_full in_utc label number relative rough short_name"
    )
    templates.filters |= {name: getattr(wording, name) for name in filters.split()}
    templates.filters |= {"to_json": json.dumps, "from_json": json.loads}
    templates.globals |= {"address": wording.address, "static": _static_address, "root": ""}
    templates.globals["new_key"] = secrets.token_hex
    for name in templates.list_templates():
        templates.get_template(name)
    return templates


async def render(template: str, status: int = 200, /, **values: Any) -> Response:
    if not _templates.cache_info().currsize:  # Compiling them would hold up the owner's loop.
        await anyio.to_thread.run_sync(_templates)
    pieces = []
    for piece in _templates().get_template(template).generate(values):
        pieces.append(piece)
        if len(pieces) % _PIECES_AT_A_TIME == 0:
            await anyio.lowlevel.checkpoint()
    return HTMLResponse("".join(pieces), status)
