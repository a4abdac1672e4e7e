"""The dashboard's files. They hold no data and need no token; the page asks the API for all else.

Each file is an endpoint of its own, so no request's path ever reaches the disk.
"""

import hashlib
from pathlib import Path

from starlette.responses import Response

from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoint

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def _endpoint(file: Path) -> Endpoint:
    body, name = file.read_bytes(), file.relative_to(_STATIC).as_posix()
    headers = {
        "Cache-Control": "no-cache",
        "Content-Security-Policy": _POLICY,
        "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }

    async def respond(call: Exchange) -> Response:
        if call.header(b"if-none-match") == headers["ETag"]:
            return Response(None, 304, headers)
        return Response(body, 200, headers, _TYPES[file.suffix])

    path = "/" if name == "index.html" else f"/static/{name}"
    return Endpoint("dashboard", name, "GET", path, respond, roles=None)


endpoints = [_endpoint(file) for file in sorted(_STATIC.rglob("*")) if file.suffix in _TYPES]
