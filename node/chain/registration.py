"""This node's own place on the subnet."""

from node.ports import Chain
from node.protocol.errors import ConfigError
from node.protocol.subnet import Neuron, Subnet


async def newest_subnet(chain: Chain) -> Subnet:
    return await chain.subnet(await chain.head())


def registered(subnet: Subnet, hotkey: str, netuid: int) -> Neuron:
    """The hotkey's UID. A node that has none, or has lost it, must stop."""
    if not (neuron := subnet.by_hotkey.get(hotkey)):
        raise ConfigError(
            f"hotkey {hotkey} is not registered on subnet {netuid}: "
            "use `btcli subnets register`, or `muster devnet register` on a devnet"
        )
    return neuron
