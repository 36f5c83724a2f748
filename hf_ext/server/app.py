"""The ASGI application."""

import asyncio
import contextlib
import functools
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from hf_ext.api.streaming import async_events
from hf_ext.devices import DeviceMode
from hf_ext.grammar.errors import GrammarError
from hf_ext.results import Delta
from hf_ext.server.bodies import Body, ChatBody, TextBody, read_body
from hf_ext.server.errors import Refusal
from hf_ext.server.reading import BodyReader, ClientCall
from hf_ext.server.replies import Json, Reply

_MOST_BODY_BYTES = 32 << 20
_MOST_REQUESTS = 256  # under way or waiting
_BODIES: dict[str, type[Body]] = {"/v1/chat/completions": ChatBody, "/v1/completions": TextBody}

_log = logging.getLogger("hf_ext.server")


class App:
    def __init__(self, reader: BodyReader, model_name: str, api_key: str, mode: DeviceMode) -> None:
        self._reader, self._name, self._mode = reader, model_name, mode
        self._authorization, self._created, self._accepted = f"Bearer {api_key}".encode(), int(time.time()), 0
        self._threads = ThreadPoolExecutor(_MOST_REQUESTS, "hf_ext.server")  # so that a slow grammar has its own
        self._turns: WeakKeyDictionary[object, asyncio.Semaphore] = WeakKeyDictionary()  # by event loop

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._reader.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            await self._route(Request(scope, receive), send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _as_refusal(error)
            headers = {"retry-after": "1"} if refusal.status == 429 else {}
            await _json(refusal.body, refusal.status, headers)(scope, receive, send)

    async def _route(self, request: Request, send: Send) -> None:
        if not secrets.compare_digest(request.headers.get("authorization", "").encode("latin-1"), self._authorization):
            raise Refusal("The API key is missing or wrong.", status=401, code="invalid_api_key")
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")).rstrip("/")
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "hf_ext"}
        pages = {"/v1/models": {"object": "list", "data": [card]}, f"/v1/models/{self._name}": card}
        if path not in pages and path not in _BODIES:
            raise Refusal(f"This server has only /v1/models, {' and '.join(_BODIES)}.", status=404)
        if request.method != (method := "GET" if path in pages else "POST"):
            raise Refusal(f"This endpoint takes only {method}.", status=405)
        if path in pages:
            await _json(pages[path])(request.scope, request.receive, send)
            return
        self._check_queue()
        data = await _limited_body(request)
        await _until_disconnect(request.receive, self._answer(request, _BODIES[path], data, send))

    def _check_queue(self) -> None:
        if self._accepted >= _MOST_REQUESTS:
            raise Refusal(f"{_MOST_REQUESTS} requests are waiting. Try again.", status=429, code="rate_limit_exceeded")

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    async def _answer(self, request: Request, kind: type[Body], data: bytes, send: Send) -> None:
        self._check_queue()
        self._accepted += 1
        try:
            call: ClientCall = await self._in_thread(lambda: self._reader.read(read_body(kind, data)))
        except BaseException:
            self._accepted -= 1
            raise
        # Generation does not wait for a slow reader, who would otherwise hold a turn.
        reply, chunks = Reply(call, self._name), asyncio.Queue[Json | None]()
        generation = asyncio.create_task(self._generate(call, reply, chunks.put_nowait if call.body.stream else None))
        generation.add_done_callback(functools.partial(self._note_end, chunks))
        try:
            if (first := await chunks.get()) is None:
                await generation
                await _json(reply.whole())(request.scope, request.receive, send)
            else:
                events = _events(first, chunks, generation)
                headers = {"cache-control": "no-cache"}
                await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(send)
        finally:
            await _cancel(generation)

    def _note_end(self, chunks: asyncio.Queue[Json | None], _: object) -> None:
        self._accepted -= 1
        chunks.put_nowait(None)

    async def _generate(self, call: ClientCall, reply: Reply, put: Callable[[Json], None] | None) -> None:
        turns = self._turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._reader.batch_size))
        async with (
            turns,
            contextlib.aclosing(async_events(call.router, call.requests, self._mode, self._threads)) as events,
        ):
            async for event in events:
                if isinstance(event, Delta):
                    if put is not None and (event.content or event.reasoning or event.tool_calls):
                        put(reply.chunk(event))
                else:
                    reply.completions[event.request] = await self._in_thread(event.completion)
                    if put is not None:
                        put(reply.last_chunk(event.request))
        if put is not None and call.body.stream_options and call.body.stream_options.include_usage:
            put(reply.usage_chunk())


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, GrammarError):
        return Refusal(str(error))
    _log.error("A request failed with %s.", type(error).__name__)  # its message may quote a prompt
    return Refusal(f"Generation failed with {type(error).__name__}.", status=500)


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


async def _limited_body(request: Request) -> bytes:
    refusal = Refusal(f"The body is past the limit of {_MOST_BODY_BYTES:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > _MOST_BODY_BYTES:
        raise refusal
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > _MOST_BODY_BYTES:
            raise refusal
    return bytes(data)


async def _events(
    first: Json, chunks: asyncio.Queue[Json | None], generation: asyncio.Task[None]
) -> AsyncIterator[str]:
    chunk: Json | None = first
    while chunk is not None:
        yield f"data: {json.dumps(chunk)}\n\n"
        chunk = await chunks.get()
    if isinstance(error := generation.exception(), Exception):
        yield f"data: {json.dumps(_as_refusal(error).body)}\n\n"
    yield "data: [DONE]\n\n"


async def _until_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """With the body read, the next message is the client's leaving."""
    answering, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            answering.result()
    finally:
        leaving.cancel()
        await _cancel(answering)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
