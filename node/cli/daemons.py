"""`muster miner` and `muster validator`."""

import os
import signal

from node.cli.common import Commands, Options, add, add_config, run_async


def add_commands(commands: Commands) -> None:
    add_config(add(commands, "miner", lambda o: serve(o, False), "train on a run, and earn"))
    add_config(
        add(
            commands,
            "validator",
            lambda o: serve(o, True),
            "judge a run's updates, vote and publish",
        )
    )


def serve(options: Options, validator: bool, adversary: str | None = None) -> None:
    signal.signal(
        signal.SIGTERM, lambda *_: os._exit(0)
    )  # Nothing is open until the daemon takes over.
    from node.config import load_config

    config = load_config(options.config)
    from node.daemon import process
    from node.roles.member import Conduct

    conduct = Conduct()
    if adversary:
        from node.devnet.adversaries import conduct_of

        conduct = conduct_of(adversary, config.network)
    run_async(process.serve(config, validator, conduct), cancel_on_signal=False)
