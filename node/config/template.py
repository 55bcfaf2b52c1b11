"""The config that `muster init` writes."""

import re
from collections.abc import Mapping
from typing import Any

import tomli_w

from node.config.files import validate
from node.config.schema import NodeConfig
from node.config.sources import place

P2P_PORTS = range(31400, 31432)
"""A node that announces an address takes the first of these that no other node has."""

_TEMPLATE = """\
# For `muster {role} --config FILE`. Paths are relative to this file, and a variable such as
# MUSTER_P2P__PORT overrides a key. `muster config show FILE` lists every key.

# "finney", "test", a ws:// node, or a devnet's http:// address. There is no default.
#network = "finney"
# Where the node keeps its state. One folder serves one node in one run.
#folder = "state"
# Your copy of the run's data. Leave it out if the run reads a data set on the Hub.
#data = "data"

[run]  # From the run's owner, as `muster genesis` printed them.
#repo = "owner/genesis"
#id = "64 hexadecimal digits"
# When the run ends, move on to the one that its owner names as the successor.
#follow_successor = true

[wallet]  # A btcli wallet. Only the hotkey is read; give its password in MUSTER_WALLET__PASSWORD.
#path = "~/.bittensor/wallets"
#name = "default"
#hotkey = "default"

[hub]  # Where to push checkpoints. The token is `hf auth login`'s, or MUSTER_HUB__TOKEN.
#repo = "you/model"
# A validator's repo grows with every round, as `muster plan` shows. These two bound it, but then
# the run can no longer be audited from this repo alone.
#keep_checkpoints = 2
#keep_aggregates = false
# A devnet's token for this node.
#token = "..."
# Another Hub than huggingface.co or the devnet, for models and for the run's data sets.
#endpoint = "https://hub.example"
#data_endpoint = "https://hub.example"

[p2p]  # {p2p}
#host = "0.0.0.0"
# By default {port}, or the next that is free, if an address is announced.
#port = {port}
# This machine's public IP address.
#announce = "203.0.113.7"
# A miner that nobody can connect to announces no address.
#inbound = false

[training]
# Whether the node trains. By default a miner does, and a validator does not.
#enabled = true
# "auto", "cpu", "cuda" or "cuda:N".
#device = "auto"

[http]  # The status page, metrics and health checks. They are read-only, and have no login.
#host = "127.0.0.1"
#port = 9956

[mqtt]  # Off unless a host is set. Give the password in MUSTER_MQTT__PASSWORD.
#host = "broker.example"
#username = "muster"
#tls = true
"""
_P2P = {
    "miner": "With an open port, a miner takes a share of the all-reduce. It earns without one.",
    "validator": "Miners on other machines must be able to reach a validator.",
}


def render(role: str, given: Mapping[str, object]) -> str:
    """The template, with the lines of these dotted keys filled in."""
    values = dict(given)
    trial: dict[str, Any] = {"network": "local", "run": {"repo": "a/b", "id": "0" * 64}}
    for key, value in values.items():
        place(trial, key, value)
    if announce := validate(NodeConfig, trial, "the options").p2p.announce:
        anywhere = "::" if announce.version == 6 else "0.0.0.0"
        values.setdefault("p2p.host", str(announce) if announce.is_loopback else anywhere)

    lines, table = [], ""
    for line in _TEMPLATE.format(role=role, p2p=_P2P[role], port=P2P_PORTS[0]).splitlines(True):
        if header := re.match(r"\[(\w+)\]", line):
            table = f"{header[1]}."
        elif (entry := re.match(r"#(\w+) =", line)) and table + entry[1] in values:
            line = tomli_w.dumps({entry[1]: values[table + entry[1]]})
        lines.append(line)
    return "".join(lines)
