"""Starts the server. This module can be imported without the `serve` extra."""

import importlib.util
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..engine.engine import Engine
from ..errors import InputError, ProviderError
from ..format.files import StrPath
from ..format.options import DEFAULT_MAX_QUEUE, validate_integer

log = logging.getLogger("csaport")
API_KEY_VARIABLE = "CSAPORT_API_KEY"
_REQUIRED_MODULES = ("deepseek_recipe", "fastapi", "llguidance", "prometheus_client", "uvicorn")


def serve(
    out: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    no_auth: bool = False,
    model_name: str | None = None,
    max_queue: int = DEFAULT_MAX_QUEUE,
    **engine_options: Any,
) -> None:
    """Serve `out` until SIGTERM or SIGINT, and then finish its requests. `engine_options` go to `Engine`."""
    if missing_names := [name for name in _REQUIRED_MODULES if not importlib.util.find_spec(name)]:
        raise ProviderError(f"serve requires {', '.join(missing_names)}: run pip install '.[serve]' in csaport")
    import uvicorn

    from .app import ServerOptions, create_app

    try:
        addresses = socket.getaddrinfo(host, validate_integer("port", port, 0, 65535), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve the host {host!r}: {error}") from None
    family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    check_access = _select_access_check(
        str(address[0]), os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key, no_auth
    )
    max_queue = validate_integer("max_queue", max_queue, 0, 2**20)
    options = ServerOptions(model_name or Path(out).resolve().name, model_name is not None, max_queue, check_access)
    with socket.create_server(address, family=family) as listener:  # first, since a model may take minutes to load
        app = create_app(Engine(out, **engine_options), options)
        url_host = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        log.info("Serving %s at http://%s:%d/v1", options.model_name, url_host, listener.getsockname()[1])
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", server_header=False)
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again after it has drained
            uvicorn.Server(config).run([listener])


def _select_access_check(address: str, api_key: str | None, no_auth: bool) -> Callable[[Any], None]:
    from .guards import check_api_key, check_local_request, is_loopback

    if api_key is not None:
        if no_auth:
            raise InputError(f"--no-auth contradicts the API key from --api-key or {API_KEY_VARIABLE}: remove one")
        if not (api_key and api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise InputError("the API key must be printable ASCII, not empty, and without spaces at its ends")
        return partial(check_api_key, api_key=api_key)
    if no_auth:
        return lambda request: None
    if not is_loopback(address):
        raise InputError(
            f"other machines can reach {address}: give --api-key or {API_KEY_VARIABLE}, or --no-auth to serve anyone"
        )
    return check_local_request
