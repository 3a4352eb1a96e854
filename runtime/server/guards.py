"""Checks on an HTTP request before its body is parsed: who sends it, and its size."""

import asyncio
import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from .errors import ApiError

MAX_BODY_BYTES = 2**24
BODY_TIMEOUT_SECONDS = 60


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_api_key(request: Request, api_key: str) -> None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode()):
        raise ApiError(401, "the API key is missing or wrong: send Authorization: Bearer KEY", "invalid_api_key")


def check_local_request(request: Request) -> None:
    """A web page can make a browser call a loopback port, and through its own DNS name also read the response."""
    for name, prefix in (("host", "//"), ("origin", "")):
        try:
            is_local = name not in request.headers or is_loopback(urlsplit(prefix + request.headers[name]).hostname)
        except ValueError:
            is_local = False
        if not is_local:
            raise ApiError(403, f"the {name} header is not a loopback address: use --api-key or --no-auth for a proxy")


async def read_body(request: Request) -> bytearray:
    too_large_error = ApiError(413, f"the request body exceeds {MAX_BODY_BYTES} bytes", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large_error
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large_error
    except TimeoutError, ClientDisconnect:
        raise ApiError(408, f"the request body did not arrive within {BODY_TIMEOUT_SECONDS} s") from None
    return body
