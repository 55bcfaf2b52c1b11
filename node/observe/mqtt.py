"""Events to an MQTT broker. They are queued, so that a dead broker costs a round nothing."""

import asyncio
import json
import logging
import re
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import aiomqtt
import tenacity

from node.observe import events
from node.observe.board import Board
from node.observe.events import Emit, Event
from node.protocol.errors import ConfigError

QUEUED = 1000
TIMEOUT = 10
FIRST_PAUSE = 0.5
MAX_PAUSE = 60
FAREWELL_SECONDS = 2
_OFFLINE = json.dumps({"online": False})
_TOPICS: dict[type[Event], str] = {
    events.Applied: "round",
    events.Void: "round",
    events.Judged: "verdict",
    events.Published: "checkpoint",
}

logging.getLogger("mqtt").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Broker:
    """Where an MQTT broker is, and how to log in to it."""

    host: str
    port: int
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: Path | None = None

    def context(self) -> ssl.SSLContext | None:
        try:
            return ssl.create_default_context(cafile=self.ca_file) if self.tls else None
        except OSError as error:
            raise ConfigError(f"cannot use mqtt.ca_file {self.ca_file}: {error.strerror}") from None

    def client(self, context: ssl.SSLContext | None, **options: Any) -> aiomqtt.Client:
        login: dict[str, Any] = {"username": self.username, "password": self.password}
        return aiomqtt.Client(
            self.host, self.port, tls_context=context, timeout=TIMEOUT, **login, **options
        )


def _trouble(said: str) -> events.Trouble:
    """An alert if waiting will not help. aiomqtt gives the cause only in words."""
    if re.search(r"(?i)not authori[sz]ed|bad user ?name", said):
        return events.Alert("mqtt", said, "Correct mqtt.username and mqtt.password.")
    if "CERTIFICATE_VERIFY_FAILED" in said:
        return events.Alert("mqtt", said, "Correct mqtt.host, or set mqtt.ca_file.")
    return events.Trouble("mqtt", said)


class Mqtt:
    """An event sink that publishes to a broker, and reconnects after any outage."""

    def __init__(self, broker: Broker, topic: str, board: Board, emit: Emit) -> None:
        self._broker, self._topic, self._board, self._emit = broker, topic, board, emit
        self._context = broker.context()
        self._queue: deque[tuple[str, str]] = deque(maxlen=QUEUED)
        self._wake = asyncio.Event()
        self._leaving = self._connected = False
        self._error = ""

    def __call__(self, event: Event) -> None:
        failed = isinstance(event, events.Judged) and event.status == "FAIL"
        for topic in (_TOPICS.get(type(event)), (failed or event.level != "info") and "alert"):
            if topic:
                head = {"time": time.time(), "event": event.name, "message": event.text()}
                self._queue.append((topic, json.dumps(head | asdict(event))))
        self._wake.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.ensure_future(self._run())
        try:
            yield
        finally:
            self._leaving = True
            self._wake.set()
            await asyncio.wait([task], timeout=FAREWELL_SECONDS * self._connected)
            task.cancel()

    async def _run(self) -> None:
        """Each outage starts again from the shortest pause."""
        while not self._leaving:
            await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_result(lambda connected: not (connected or self._leaving)),
                wait=tenacity.wait_exponential(multiplier=FIRST_PAUSE, max=MAX_PAUSE),
            )(self._connect)
            await asyncio.sleep(0 if self._leaving else FIRST_PAUSE)

    async def _connect(self) -> bool:
        """Publish for as long as one connection lasts. False if none was made."""
        will = aiomqtt.Will(f"{self._topic}/status", _OFFLINE, qos=1, retain=True)
        # With a fixed name, the broker drops a half-dead connection, and its will comes first.
        name = f"muster-{self._board.hotkey}"
        try:
            async with self._broker.client(self._context, will=will, identifier=name) as client:
                self._connected, self._error = True, ""
                await self._converse(client)
        except (aiomqtt.MqttError, OSError) as error:
            if str(error) != self._error:
                self._error = str(error)
                self._emit(_trouble(f"{self._broker.host}: {error}"))
        connected, self._connected = self._connected, False
        return connected

    async def _converse(self, client: aiomqtt.Client) -> None:
        while self._queue or not self._leaving:
            self._wake.clear()
            await self._retain(client, json.dumps({"online": True, **self._board.status()}))
            while self._queue:
                topic, payload = oldest = self._queue[0]
                await client.publish(f"{self._topic}/{topic}", payload, qos=1)
                if self._queue[0] is oldest:
                    self._queue.popleft()
            with suppress(TimeoutError):  # Only a write shows that the connection is lost.
                await asyncio.wait_for(self._wake.wait(), 0 if self._leaving else MAX_PAUSE / 2)
        await self._retain(client, _OFFLINE)  # Leaving in good order sends no will.

    async def _retain(self, client: aiomqtt.Client, payload: str) -> None:
        await client.publish(f"{self._topic}/status", payload, qos=1, retain=True)
