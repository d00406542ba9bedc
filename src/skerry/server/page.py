"""Serves the chat page."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse


def page(request: Request) -> HTMLResponse:
    """The policy lets the page's own script and style run, and lets it reach this server alone."""
    html = files("skerry.server").joinpath("page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    policy += "; frame-ancestors 'none'; require-trusted-types-for 'script'"
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"})
