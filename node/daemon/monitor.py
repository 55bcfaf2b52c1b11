"""Connects a daemon's events to all that reports on it."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from node.concurrency import cancel_all
from node.config.schema import NodeConfig, secret
from node.daemon.watchdog import Watchdog
from node.observe import http, stray_output
from node.observe.board import Board
from node.observe.events import Emit, Event, Serving, Trouble
from node.observe.logs import Log
from node.observe.mqtt import Broker, Mqtt
from node.observe.node_tracking import NodeTracking
from node.observe.secrecy import masked
from node.observe.systemd import Notifier
from node.observe.trackers import Destinations
from node.protocol.errors import printable
from node.store.files import write_bytes
from node.store.folder import Folder


def broker_of(config: NodeConfig) -> Broker | None:
    mqtt = config.mqtt
    if not mqtt.host:
        return None
    port = mqtt.port or (8883 if mqtt.tls else 1883)
    return Broker(mqtt.host, port, mqtt.username, secret(mqtt.password), mqtt.tls, mqtt.ca_file)


@asynccontextmanager
async def monitoring(
    config: NodeConfig, role: str, hotkey: str, *listeners: Emit
) -> AsyncIterator[Watchdog]:
    """Yields the function to emit events with. It needs no network, so outages show in it."""
    folder = Folder(config.folder)
    sinks: list[Emit] = [log := Log(folder.log)]

    def emit(event: Event) -> None:
        if isinstance(event, Trouble):  # The only event with text that we did not write.
            event = replace(event, error=printable(masked(event.error, config.secrets), 1000))
        for sink in sinks:
            sink(event)

    watchdog = Watchdog(emit)
    board = Board(role, hotkey, watchdog.healthy, folder.paused.exists)
    notifier = Notifier(board)
    sinks += [board, notifier, *listeners]
    async with AsyncExitStack() as stack:
        if not sys.stderr.isatty():
            stack.enter_context(stray_output.captured(log))
        if broker := broker_of(config):
            sinks.append(mqtt := Mqtt(broker, f"{config.mqtt.prefix}/{hotkey}", board, emit))
            await stack.enter_async_context(mqtt.running())
        chosen = config.trackers
        places = Destinations(f"{role}-{hotkey[:8]}", chosen.tensorboard, chosen.wandb, folder.path)
        if trackers := await stack.enter_async_context(places.opened()):
            sinks.append(tracking := NodeTracking(trackers, board, emit))
            await stack.enter_async_context(tracking.running())
        address = await stack.enter_async_context(
            http.serving(board, config.http.host, config.http.port)
        )
        write_bytes(folder.role, f"{role}\n".encode())
        write_bytes(folder.http, f"{address}\n".encode())
        stack.callback(folder.http.unlink, missing_ok=True)
        stack.push_async_callback(cancel_all, [asyncio.ensure_future(notifier.keep_alive())])
        emit(Serving())
        yield watchdog
