"""Lists the names that users may rely on: flags, keys, JSON fields, events, metrics and topics.

`fixtures/release_2/surface.json` holds what these functions returned with release 2's `node`,
which includes all of release 1's names. Each returns a set of
lines that begin with their kind, such as "flag muster audit --repo".
"""

import argparse
import json
import os
from contextlib import closing
from dataclasses import fields
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import patch

import aiomqtt
from prometheus_client.parser import text_string_to_metric_families

from node.cli.main import parser
from node.observe import events
from node.rehearsal.swarm import Seat, Swarm
from tests.stored.reopening import (
    FIXTURES,
    MINER,
    PUBLISHED_REPO,
    VALIDATOR,
    muster,
    muster_json,
    reopened,
    unpack,
)

ROUTES = ("/", "/page.css", "/page.js", "/metrics", "/healthz", "/readyz", "/status", "/history")
"""All that release 2 serves. A daemon does not list its routes, so each of them is tried."""
LABELS_WITH_FIXED_VALUES = ("phase", "status", "direction")


def declared():
    """Commands, flags, keys and events, which can be listed without running anything."""
    recipe = Swarm(Path(), [Seat("validator")], seed=0).recipe(Path(), 1)
    schema = type(recipe).model_json_schema()
    config = muster_json("config", "show", FIXTURES / "release_2/node_configs/miner.toml")
    return {
        *_command_line(parser(), "muster"),
        *_spec_keys(schema, schema["$defs"], ""),
        *(f"config-key {key}" for key in config),
        *_event_kinds(events.Event),
    }


def _command_line(command_parser, command):
    yield f"command {command}"
    positionals = 0
    for action in command_parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _command_line(inner, f"{command} {name}")
            continue
        positionals += not action.option_strings
        for flag in action.option_strings or [f"<argument {positionals}>"]:
            yield f"flag {command} {flag}"
            yield from (f"choice {command} {flag} {choice}" for choice in action.choices or ())


def _spec_keys(schema, definitions, key):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"spec-choice {key} {choice}" for choice in schema.get("enum", ()))
    for option in schema.get("anyOf", ()):
        yield from _spec_keys(option, definitions, key)
    for name, inner in schema.get("properties", {}).items():
        inner_key = f"{key}.{name}" if key else name
        yield f"spec-key {inner_key}"
        yield from _spec_keys(inner, definitions, inner_key)


def _event_kinds(base):
    """Every event that a log can hold, including those that only a fault brings about."""
    for kind in base.__subclasses__():
        if kind is not events.Detail:
            name = object.__new__(kind).name
            yield f"event {name} at level {kind.level}"
            yield from (f"event {name} .{field.name}" for field in fields(kind))
            yield from _event_kinds(kind)


def _fields(prefix, value, path=""):
    """The path of every field. Keys that are data, such as UIDs, are written as `*`."""
    if isinstance(value, list):
        for item in value:
            yield from _fields(prefix, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            is_data = key.isdecimal() or path.endswith((".troubles", f".{PUBLISHED_REPO}"))
            if not is_data:
                yield f"{prefix} {path}.{key}"
            yield from _fields(prefix, item, f"{path}.{'*' if is_data else key}")


def demo_output(folder):
    data = unpack("release_2/thin", folder / "stored") / "data/code.txt"
    small = "--miners", 1, "--rounds", 1, "--data", data
    return set(_fields("json demo", muster_json("demo", "--dir", folder / "demo", *small)))


def command_output(folder):
    """The `--json` fields of the commands that need no daemon."""
    table, results = folder / "throughput.csv", folder / "results.json"
    spec, data = folder / "run.toml", folder / "data/code.txt"
    with reopened("release_2/thin", folder) as stored:
        network, config = ("--network", stored.swarm.address), stored.config(MINER)
        steps = "--batch-sizes", 1, 2, "--steps", 1, "--device", "cpu"
        commands = {
            "explain": ["explain", MINER, "--config", config],
            "audit of a run": ["audit", "--repo", PUBLISHED_REPO, *network],
            "audit of a checkpoint": ["audit", folder / "checkpoint"],
            "eval": ["eval", PUBLISHED_REPO, *network, "--data", data, "--out", results],
            "inspect of a checkpoint": ["inspect", folder / "checkpoint"],
            "inspect of results": ["inspect", results],
            "inspect of devices": ["inspect", config.with_name("model_device_summary.json")],
            "inspect of a sharding": ["inspect", _sharding_file(folder)],
            "bench": ["bench", "--spec", spec, *steps, "--out", table],
            "plan of a run": ["plan", "--table", table, "--spec", spec],
            "plan of rows": ["plan", "--table", table, "--predict", table],
            "plan of a swarm": ["plan", "--spec", spec, "--miners", 4, "--tokens-per-second", 1000],
            "ledger": ["ledger", "--repo", PUBLISHED_REPO, *network],
            "export": ["export", folder / "checkpoint", "--out", folder / "model"],
            "data": ["data", spec],
            "rehearse": ["rehearse", spec, "--rounds", 1],
            "config check": ["config", "check", config],
            "config show": ["config", "show", config],
        }
        outputs = {name: muster_json(*command) for name, command in commands.items()}
        outputs["config show"] = outputs["config show"]["network"]  # All keys have these fields.
        wallet = "--wallet", "new", "--wallet-path", folder / "wallets"
        outputs["devnet register"] = json.loads(
            muster("devnet", "register", "--dir", folder / "devnet", *wallet)
        )
        repo = f"{outputs['devnet register']['hub_namespace']}/genesis"
        with patch.dict(os.environ, MUSTER_HUB__TOKEN=outputs["devnet register"]["hub_token"]):
            outputs["genesis"] = muster_json("genesis", spec, "--repo", repo, *network)
    return {line for name, output in outputs.items() for line in _fields(f"json {name}", output)}


def _sharding_file(folder):
    """The sharding of an Orbax checkpoint with one tensor, whose name is "w" in base64."""
    placed = {"sharding_type": "SingleDeviceSharding", "device_str": "cpu:0"}
    (file := folder / "_sharding").write_text(json.dumps({"dw==": json.dumps(placed)}))
    return file


def daemon_output(folder, broker_port):
    """What a validator and a miner show over two rounds: by HTTP, in their logs and by MQTT."""
    with reopened("release_2/thin", folder) as stored:
        listener = stored.wait_for(_subscribe(broker_port))
        stored.name_run(MINER, stored.migrate())
        stored.start_daemons()  # They put the earlier run's files away.
        for seat in stored.swarm.seats:
            seat.process.terminate()
            seat.process.wait()
        # Damaged work makes the miner report trouble, which is what the alert topic is for.
        (stored.swarm.home(MINER) / "work.safetensors").write_bytes(b"damaged")
        stored.start_daemons(MUSTER_MQTT__HOST="127.0.0.1", MUSTER_MQTT__PORT=str(broker_port))
        stored.decide_the_first_round()

        config = "--config", stored.config(MINER)
        doctor = muster_json("doctor", *config, "--network", stored.swarm.address)
        found = {
            *_fields("json doctor", doctor),
            *(f"json doctor check {row['check']}" for row in doctor["checks"]),
            *_fields("json status", muster_json("status", *config)),
            *_served(stored.swarm.page(MINER)),
        }
        assert stored.finish() == [0, 0]
        for event in (*stored.new_events(VALIDATOR), *stored.new_events(MINER)):
            # Whether weights are set in so short a time depends on the chain's rate limit.
            if event["event"] != "weights_set":
                found |= set(_fields(f"logged {event['event']}", event))
        hotkeys = [key.hotkey for key in stored.swarm.keys]
        return found | stored.wait_for(_topics(listener, hotkeys))


def _served(page):
    bodies = {}
    for route in ROUTES:
        with closing(HTTPConnection(page.removeprefix("http://"), timeout=60)) as connection:
            connection.request("GET", route)
            response = connection.getresponse()
            if response.status != 404:
                bodies[route] = response.read().decode()
                yield f"route {route} as {response.headers.get_content_type()}"
    for family in text_string_to_metric_families(bodies.get("/metrics", "")):
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                fixed = f"={value}" if label in LABELS_WITH_FIXED_VALUES else ""
                yield f"label {sample.name} {label}{fixed}"


async def _subscribe(port):
    # The client cannot ping the broker while this process blocks, so it promises no pings.
    listener = await aiomqtt.Client("127.0.0.1", port, keepalive=3600).__aenter__()
    await listener.subscribe("#", qos=1)
    return listener


async def _topics(listener, hotkeys):
    """Reads all that the daemons sent, up to a message of its own that marks the end."""
    found = set()
    await listener.publish("end", qos=1)
    async for message in listener.messages:
        if (topic := message.topic.value) == "end":
            break
        for hotkey in hotkeys:
            topic = topic.replace(hotkey, "HOTKEY")
        found |= set(_fields(f"topic {topic}", json.loads(message.payload)))
    await listener.__aexit__(None, None, None)
    return found
