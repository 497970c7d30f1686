"""HTTP calls to one server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from control_plane.gateway.errors import Abandoned, DeadlinePassed, RequestError, Unavailable
from control_plane.gateway.upstreams.openai.refusals import refusal
from control_plane.gateway.upstreams.upstream import Metadata

# The largest embeddings that OpenAI allows take about a third of this.
MAX_ANSWER_BYTES = 512 * 2**20
_MAX_ERROR_BYTES = 2**20
# Servers close a connection that has been idle for five seconds.
_KEEP_ALIVE_S = 3
_CONNECT_TIMEOUT_S = 5
# What a broken connection raises, and what reading an answer of the wrong shape does.
_UNUSABLE = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Endpoint:
    url: str  # up to and with /v1
    key: str = field(default="", repr=False)
    # The name and port that it was given by, where the URL has one of that name's addresses instead.
    named: str = ""


class Client:
    def __init__(self, endpoint: Endpoint, name: str, silence_s: float | None = None) -> None:
        """`name` is what messages call the server. A call fails once it has been silent for `silence_s`."""
        self.name, self._endpoint = name, endpoint
        headers = {"content-type": "application/json"}
        headers |= {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        headers |= {"host": endpoint.named} if endpoint.named else {}
        is_renamed = endpoint.named and endpoint.url.startswith("https")
        self._certified_name = endpoint.named.rpartition(":")[0] if is_renamed else None
        self._session = aiohttp.ClientSession(
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=silence_s),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            # One tenant's cookies must not ride along with another's request.
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        # Each with the model for whose silence it may be abandoned.
        self._open_calls: dict[asyncio.Timeout, str | None] = {}

    @asynccontextmanager
    async def call(
        self, route: str, body: bytes | None = None, headers: Metadata = (), tag: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives a response of status 200. Leaving early closes the connection, which cancels the work.

        A route that begins with a slash lies beside /v1, and not under it.
        """
        if self._session.closed:
            raise Unavailable(f"{self.name} is no longer a replica", retry_after_s=1)
        abandoning = asyncio.timeout(None)
        try:
            async with abandoning:
                self._open_calls[abandoning] = tag
                async with await self._send(route, body, headers) as response:
                    if response.status != 200:
                        text = (await read(response, _MAX_ERROR_BYTES)).decode(errors="replace")
                        raise self.refusal(response.status, text, response.headers.get("retry-after", ""))
                    yield response
        except _UNUSABLE as error:
            if abandoning.expired():
                raise Abandoned(f"{self.name} has stopped answering", retry_after_s=1) from None
            problem = f"{self.name} gave no usable answer ({type(error).__name__})"
            raise Unavailable(problem, retry_after_s=1) from None
        finally:
            del self._open_calls[abandoning]

    async def fetch(self, route: str, body: bytes | None, timeout_s: float | None) -> bytes:
        try:
            async with asyncio.timeout(timeout_s), self.call(route, body) as response:
                return await read(response)
        except TimeoutError:
            raise DeadlinePassed(f"{self.name} did not answer within {timeout_s:g} s") from None

    def refusal(self, status: int, text: str, retry_after: str = "") -> RequestError:
        key = self._endpoint.key
        # Keys such as "none" are for servers that check none, and are ordinary words.
        return refusal(self.name, status, text.replace(key, "***") if len(key) > 5 else text, retry_after)

    def abandon(self, model: str | None) -> None:
        for abandoning, tag in self._open_calls.items():
            if model in (None, tag) and not abandoning.expired():
                abandoning.reschedule(0)

    async def close(self) -> None:
        self.abandon(None)
        await self._session.close()

    async def _send(self, route: str, body: bytes | None, headers: Metadata) -> aiohttp.ClientResponse:
        base = self._endpoint.url
        url = base.removesuffix("/v1") + route if route.startswith("/") else f"{base}/{route}"

        async def send() -> aiohttp.ClientResponse:
            return await self._session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=headers,
                allow_redirects=False,
                server_hostname=self._certified_name,
            )

        try:
            return await send()
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                raise
            # A server may close a kept connection just as a request is written to it.
            return await send()


async def read(response: aiohttp.ClientResponse, max_bytes: int = MAX_ANSWER_BYTES) -> bytes:
    pieces, size_bytes = [], 0
    async for piece in response.content.iter_any():
        pieces.append(piece)
        if (size_bytes := size_bytes + len(piece)) > max_bytes:
            raise ValueError("the answer is too large")
    return b"".join(pieces)
