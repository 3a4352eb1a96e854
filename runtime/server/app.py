"""The server's routes."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from ..engine.engine import Engine
from ..errors import CsaportError, InputError
from .chat import ChatJob
from .chat_prompts import ChatPromptEncoder
from .completions import CompletionJob
from .engine_thread import EngineThread
from .errors import ApiError, create_json_response
from .guards import read_body
from .job import Job
from .metrics import Metrics
from .protocol import ChatBody, CompletionBody, GenerationBody, parse_body
from .responses import JobResponse


class ServerOptions(NamedTuple):
    """`check_access` raises ApiError to refuse a request. With `checks_model_name`, another `model` is refused."""

    model_name: str
    checks_model_name: bool
    max_queue: int
    check_access: Callable[[Request], None]


def create_app(engine: Engine, options: ServerOptions) -> FastAPI:
    routes = _Routes(engine, options)
    app = FastAPI(
        lifespan=lambda _: routes.engine_thread.run(),
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((ApiError, CsaportError, HTTPException, Exception), routes.handle_error),
    )
    app.add_route("/v1/chat/completions", routes.create_chat_completion, ["POST"])
    app.add_route("/v1/completions", routes.create_completion, ["POST"])
    app.add_route("/v1/models", routes.list_models)
    app.add_route("/v1/models/{name:path}", routes.get_model)
    app.add_route("/health", routes.get_health)
    app.add_route("/metrics", routes.get_metrics)
    return app


class _Routes:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._engine, self._options, self._metrics = engine, options, Metrics(engine)
        self.engine_thread = EngineThread(engine, options.max_queue)
        self._model = {"id": options.model_name, "object": "model", "created": int(time.time()), "owned_by": "csaport"}
        self._model["max_model_len"] = engine.max_context
        self._chat_encoder: ChatPromptEncoder | str  # or why the export cannot chat
        engine.tokenizer.decode([])  # an export without one fails at the start
        try:
            self._chat_encoder = ChatPromptEncoder(engine)
        except InputError as error:
            self._chat_encoder = str(error)

    async def create_chat_completion(self, request: Request) -> Response:
        body = await self._read_body(request, ChatBody)
        if isinstance(self._chat_encoder, str):
            raise InputError(self._chat_encoder)
        return self._create_response(ChatJob(self._engine, body, self._options.model_name, self._chat_encoder))

    async def create_completion(self, request: Request) -> Response:
        body = await self._read_body(request, CompletionBody)
        return self._create_response(CompletionJob(self._engine, body, self._options.model_name))

    async def _read_body[T: GenerationBody](self, request: Request, body_type: type[T]) -> T:
        self._options.check_access(request)
        body = parse_body(await read_body(request), body_type)
        if body.model and self._options.checks_model_name:
            self._check_model_name(body.model)
        return body

    def _check_model_name(self, name: str) -> None:
        if name != (served_name := self._options.model_name):
            raise ApiError(404, f"this server has the model {served_name!r}, not {name!r}", "model_not_found", "model")

    def _create_response(self, job: Job) -> Response:
        return JobResponse(job, self.engine_thread, self._metrics.first_token_seconds.observe)

    async def list_models(self, request: Request) -> Response:
        self._options.check_access(request)
        return create_json_response({"object": "list", "data": [self._model]})

    async def get_model(self, request: Request) -> Response:
        self._options.check_access(request)
        self._check_model_name(request.path_params["name"])
        return create_json_response(self._model)

    async def get_health(self, request: Request) -> Response:
        if failure := await asyncio.to_thread(lambda: self._engine.failure):  # it may wait for a pipeline's workers
            raise ApiError(503, f"the engine has failed with {type(failure).__name__}")
        return create_json_response({"status": "ok"})

    async def get_metrics(self, request: Request) -> Response:
        self._options.check_access(request)
        return Response(self._metrics.format_text(), media_type=CONTENT_TYPE_LATEST)

    async def handle_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        api_error = ApiError.from_exception(error)
        self._metrics.errors.labels(api_error.status).inc()
        return api_error.to_response()
