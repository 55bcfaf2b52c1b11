"""`muster miner` and `muster validator`, which run a node until its run ends."""

import os
import signal

from node.cli.common import Commands, Options, add, add_config, add_overrides, config_of, run_async


def add_commands(commands: Commands) -> None:
    for parser in (
        add(commands, "miner", lambda o: serve(o, False), "train on a run, and earn"),
        add(commands, "validator", lambda o: serve(o, True), "judge updates, vote and publish"),
    ):
        add_config(parser)
        add_overrides(parser)


def serve(options: Options, validator: bool, adversary: str | None = None) -> None:
    # Nothing is open until the daemon takes over.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    config = config_of(options)

    from node.daemon import equipment, process
    from node.daemon.assembly import Conduct

    conduct = Conduct()
    if adversary:
        from node.rehearsal.adversaries import conduct_of

        conduct = conduct_of(adversary, config.network)
    if equipment.rank_count() == 1:
        return run_async(process.serve(config, validator, conduct), cancel_on_signal=False)
    equipment.check_ranks(config, validator)

    from node.daemon.torchrun import Rank, naming_lost_ranks

    with naming_lost_ranks():
        if (rank := Rank(config)).team.leads:
            run_async(rank.lead(conduct), cancel_on_signal=False)
        else:
            rank.assist()
