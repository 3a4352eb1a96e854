"""Errors in the form of OpenAI's API."""

import logging
from typing import Any

import msgspec
from fastapi import Response

from ..errors import CorruptExportError, CsaportError, InputError, NotFiniteError

log = logging.getLogger("csaport")
_MAX_MESSAGE_CHARACTERS = 1000  # a message may quote the request


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS])
        self.status, self._code, self._param = status, code, param

    @staticmethod
    def from_exception(error: Exception) -> ApiError:
        """An error that the request did not cause goes to the log, since it may name the server's files."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, NotFiniteError):
            return ApiError(500, str(error), "overflow")
        if isinstance(error, InputError) and not isinstance(error, CorruptExportError):
            return ApiError(400, str(error))
        log.error("a request failed: %s", error, exc_info=None if isinstance(error, CsaportError) else error)
        return ApiError(500, f"the request failed with {type(error).__name__}: the server's log has the cause")

    def to_body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

    def to_response(self) -> Response:
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status)
        return create_json_response(self.to_body(), self.status, headers)


def create_json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def create_unsupported_error(param: str, reason: str = "") -> ApiError:
    return ApiError(400, f"{param} is not supported{reason and ' '}{reason}", "unsupported_parameter", param)
