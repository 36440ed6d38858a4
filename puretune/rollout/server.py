"""The one HTTP handler for OpenAI's API, which an agent in training and `sample.py --serve` both speak to.

It runs in a thread of its own. It reads a request, hands it to the `Desk` that its key names, and waits for the reply.
"""

import asyncio
import json
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import ValidationError

from puretune.rollout import protocol
from puretune.rollout.calls import in_the_background
from puretune.rollout.protocol import Ask, Desk
from puretune.template.sandbox import OverLimit
from safeio import UserError, as_user_error, require

try:
    from aiohttp import web
except ImportError:
    raise UserError("--grpo.agent and --serve need aiohttp: pip install aiohttp") from None

_MOST_BYTES = 2**25  # of a request
_TICK = 0.01  # seconds between two looks for new tokens to stream
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
DeskFor = Callable[[str], Desk | None]  # from a request's key


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)


def _problem(error: Any) -> str:
    return f"{error['loc'][0]}: {'this is not supported' if error['type'] == 'extra_forbidden' else error['msg']}"


async def _chunks(desk: Desk, asks: list[Ask]) -> AsyncIterator[dict[str, Any]]:
    """Each time that a reply has new tokens, or has ended."""
    ended = asyncio.gather(*(asyncio.wrap_future(ask.reply) for ask in asks))
    going, counts, sent = dict(enumerate(asks)), [0] * len(asks), [Counter[str]() for _ in asks]
    while going:
        await asyncio.wait([ended], timeout=_TICK)
        for index, ask in list(going.items()):
            if ask.reply.done() or len(ask.drawn) > counts[index]:
                counts[index], choice = len(ask.drawn), protocol.choice(desk.renderer, ask, sent[index])
                if choice["finish_reason"]:
                    del going[index]
                yield protocol.response(asks, desk.model, [choice | {"index": index}])
    if asks[0].request.stream_options.get("include_usage"):
        yield protocol.response(asks, desk.model, []) | protocol.usage(asks)


async def _respond(desk: Desk, asks: list[Ask], http: web.Request) -> web.StreamResponse:
    if desk.is_training or not asks[0].request.stream:
        await asyncio.wait([asyncio.wrap_future(ask.reply) for ask in asks])
    if asks[0].reply.cancelled():
        return _error(401, "this key's episode has ended", "invalid_api_key")
    if not asks[0].request.stream:
        choices = [protocol.choice(desk.renderer, ask, Counter()) | {"index": index} for index, ask in enumerate(asks)]
        return web.json_response(protocol.response(asks, desk.model, choices) | protocol.usage(asks))
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await stream.prepare(http)
    async for chunk in _chunks(desk, asks):
        await stream.write(f"data: {json.dumps(chunk)}\n\n".encode())
    await stream.write(b"data: [DONE]\n\n")
    return stream


async def _complete(desk: Desk, kind: type[protocol.Request], http: web.Request) -> web.StreamResponse:
    desk.has_been_asked = True
    try:
        request = protocol.read(kind, await http.read(), desk.is_training)
        asks = [Ask(request, episode) for episode in request.episodes(desk.renderer) for _ in range(request.n)]
        asks = desk.take(asks, http.headers.get("X-Stainless-Retry-Count", "0") != "0")  # as OpenAI's SDKs mark a retry
    except web.HTTPRequestEntityTooLarge:
        return _error(413, f"the request has more than {_MOST_BYTES:,} bytes")
    except OverLimit as error:
        return _error(400, str(error), "context_length_exceeded")
    except ValidationError as error:
        return _error(400, "; ".join(dict.fromkeys(map(_problem, error.errors()[:3]))))
    except (UserError, ValueError) as error:
        return _error(400, str(error))
    try:
        return await _respond(desk, asks, http)
    except (asyncio.CancelledError, ConnectionError):
        for ask in asks:
            ask.is_abandoned = True
        raise asyncio.CancelledError from None


async def _handle(desk_for: DeskFor, has_keys: bool, http: web.Request) -> web.StreamResponse:
    desk = desk_for(http.headers.get("Authorization", "").removeprefix("Bearer "))
    if not desk:
        return _error(401, "the API key is wrong, or its episode has ended", "invalid_api_key")
    if not has_keys and (http.url.host not in _LOOPBACK or "Origin" in http.headers):  # a web page is calling
        return _error(403, "only programs on this machine are served, unless PURETUNE_API_KEY is set")
    match http.method, http.path:
        case "GET", "/v1/models":
            model = {"id": desk.model, "object": "model", "created": 0, "owned_by": "puretune"}
            return web.json_response({"object": "list", "data": [model]})
        case "POST", "/v1/chat/completions":
            return await _complete(desk, protocol.ChatRequest, http)
        case "POST", "/v1/completions" if not desk.is_training:
            return await _complete(desk, protocol.TextRequest, http)
    return _error(404, f"{http.method} {http.path} is not served; use POST /v1/chat/completions")


async def _serve(listener: socket.socket, handle: Callable[[web.Request], Any]) -> None:
    app = web.Application(client_max_size=_MOST_BYTES)
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    try:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


@contextmanager
def listening(desk_for: DeskFor, host: str = "127.0.0.1", port: int = 0, has_keys: bool = True) -> Iterator[str]:
    """Serve within this block, and yield the base URL. Port 0 is any that is free."""
    require(has_keys or host in _LOOPBACK, f"--host {host} is open to other machines, so set a key in PURETUNE_API_KEY")
    with as_user_error(f"cannot listen on port {port} of {host}", OSError, OverflowError):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    with listener, in_the_background(is_users=False) as start:
        serving = start(partial(_serve, listener, partial(_handle, desk_for, has_keys)))
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        finally:
            serving.cancel()
