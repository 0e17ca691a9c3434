"""MONAI Label's ASGI application, restricted to its own origin. Only MONAI Label's environment can import this module.

MONAI Label 0.8.5 lets every web origin read the studies, and fails at startup if ``MONAI_LABEL_CORS_ORIGINS`` is set.
"""

from urllib.parse import urlsplit

from monailabel.app import app as unrestricted_app
from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send


async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse a request from a web page of another origin. 3D Slicer sends no ``Origin`` header."""
    headers = Headers(raw=scope.get("headers", []))
    if "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host"):
        await PlainTextResponse("Cross-origin requests are not allowed.", 403)(scope, receive, send)
    else:
        await unrestricted_app(scope, receive, send)


# A page whose host name resolves to 127.0.0.1 (DNS rebinding) passes the origin check, but has that name in "Host".
handle_loopback_request = TrustedHostMiddleware(handle_request, allowed_hosts=["127.0.0.1", "localhost"])
