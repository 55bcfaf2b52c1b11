"""Whether the run can work on its subnet, and whether this hotkey would be paid there."""

from node.chain.keys import coldkey_beside
from node.config.schema import NodeConfig
from node.doctor.report import Diagnosis, Result, passed
from node.ports import Chain
from node.protocol import subnet_fit
from node.protocol.run import Run
from node.protocol.subnet import Neuron
from node.protocol.tally import active


async def check(
    config: NodeConfig, validator: bool, run: Run, chain: Chain, me: Neuron | None
) -> Diagnosis:
    """It needs no registration, so that it can speak before the operator pays for one."""
    head = await chain.head()
    subnet = await chain.subnet(head)  # One that does not exist would show the default settings.
    settings, spec = await chain.settings(), run.spec_in(number := run.round_at(head).number)
    found = list(subnet_fit.to_run(spec, settings))
    if voters := active(run, subnet, number):
        found += subnet_fit.to_validators(spec, voters)
    if config.trains(validator):
        coldkey = me.coldkey if me else coldkey_beside(config.wallet.keyfile)
        found += subnet_fit.to_training(coldkey, validator, settings)
    if not found:
        return passed(subnet_fit.summary(settings))
    found.sort(key=lambda objection: not objection.fatal)
    return Diagnosis(
        Result.FAIL if found[0].fatal else Result.WARN,
        "; ".join(objection.cause for objection in found),
        " ".join(objection.remedy for objection in found),
    )
