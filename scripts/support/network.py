"""Network namespaces on one bridge, none of which has a route to anything else."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

BRIDGE = "10.77.0.1"


def sh(command: str, space: str | None = None) -> bytes:
    done = subprocess.run([*within(space), *command.split()], check=True, stdout=subprocess.PIPE)
    return done.stdout


def within(space: str | None) -> list[str]:
    return ["ip", "netns", "exec", space] if space else []


def address(index: int) -> str:
    return f"10.77.0.{10 + index}"


@contextmanager
def hosts(prefix: str, rates: Sequence[str | None]) -> Iterator[None]:
    """Host N is the namespace PREFIX-N. A rate holds each way, and None is no limit."""
    if os.geteuid():
        sys.exit("this needs root")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the namespaces are removed.
    made = []
    try:
        for space in [prefix, *(f"{prefix}-{index}" for index in range(len(rates)))]:
            sh(f"ip netns add {space}")
            made.append(space)
            sh("ip link set lo up", space)
        sh("ip link add br0 type bridge", prefix)
        sh(f"ip addr add {BRIDGE}/24 dev br0", prefix)
        sh("ip link set br0 up", prefix)
        for index, space in enumerate(made[1:]):
            sh(f"ip link add port{index} type veth peer name eth0 netns {space}", prefix)
            sh(f"ip link set port{index} master br0 up", prefix)
            sh(f"ip addr add {address(index)}/24 dev eth0", space)
            sh("ip link set eth0 up", space)
            for device, where in (("eth0", space), (f"port{index}", prefix)):
                if rate := rates[index]:
                    sh(
                        f"tc qdisc add dev {device} root tbf rate {rate} burst 128kb latency 400ms",
                        where,
                    )
        yield
    finally:
        for space in made:
            sh(f"ip netns delete {space}")


def sent(space: str) -> int:
    """The bytes that have left a host, headers and all."""
    return json.loads(sh("ip -json -stats link show eth0", space))[0]["stats64"]["tx"]["bytes"]
