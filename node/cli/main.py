"""The `muster` command: it gathers the subcommands, runs one, and turns errors into exit codes."""

import argparse
import io
import os
import sys
import traceback
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from node.cli import (
    audit,
    bench,
    config,
    control,
    daemons,
    data,
    demo,
    deny,
    devnet,
    explain,
    export,
    genesis,
    join,
    launch,
    migrate,
    models,
    plan,
    rehearse,
    results,
    steering,
    watch,
)
from node.failures.machine import faults_in
from node.observe.secrecy import admit, masked
from node.protocol.errors import ConfigError, MusterError, NeedsOperator, printable
from node.proxies import spare_loopback

EXIT_CONFIG = 78
EXIT_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """argparse repeats what it cannot parse, which may be a secret in the wrong place."""

    def error(self, message: str) -> NoReturn:
        super().error(masked(message))


def parser() -> argparse.ArgumentParser:
    root: argparse.ArgumentParser = _Parser(
        prog="muster", description="Decentralized language-model training on Bittensor."
    )
    root.add_argument("--version", action="version", version=f"muster {version('muster-node')}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (
        launch,
        demo,
        join,
        config,
        control,
        daemons,
        rehearse,
        data,
        genesis,
        steering,
        migrate,
        watch,
        explain,
        audit,
        models,
        results,
        export,
        bench,
        plan,
        deny,
        devnet,
    ):
        module.add_commands(commands)
    return root


def _check_hub_addresses(options: argparse.Namespace) -> None:
    """Check `--hub` and `--data-hub` once, for every command that has them."""
    for name in ("hub", "data_hub"):
        if isinstance(typed := vars(options).get(name), str) and typed:
            from node.config.schema import check_hub

            try:
                setattr(options, name, check_hub(typed).rstrip("/"))
            except ValueError as error:
                raise ConfigError(f"--{name.replace('_', '-')}: {error}") from None


def _prepare_environment() -> None:
    """Settle the variables that libraries read for themselves, many of them on import."""
    admit(os.environ.get("HF_TOKEN", "").strip())
    # Without this, huggingface_hub calls huggingface.co even when it is pointed elsewhere.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["HF_HUB_DISABLE_XET"] = "1"  # Xet transfers ignore every timeout.
    spare_loopback()
    if os.path.expanduser("~") == "~":  # Importing bittensor fails if no home is known.
        os.environ["HOME"] = "/nonexistent"


def run(arguments: list[str]) -> int:
    """Run one command line in this process, and return its exit code."""
    _prepare_environment()
    options = parser().parse_args(arguments)
    try:
        _check_hub_addresses(options)
        with faults_in(vars(options).get("dir") or vars(options).get("out")):
            options.command(options)
    except BrokenPipeError:  # The reader of the output has gone, as happens under `| head`.
        return 1
    except (MusterError, OSError) as error:
        print(f"muster: {printable(masked(str(error)), 1000)}", file=sys.stderr)
        return EXIT_CONFIG if isinstance(error, ConfigError | NeedsOperator) else 1
    except RuntimeError as error:
        # torch's error is recognized by its name, because importing torch takes seconds.
        if type(error).__name__ != "OutOfMemoryError":
            raise
        print(f"muster: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0


def main() -> NoReturn:
    """Run the command in `sys.argv`, and end the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal has every character.
    try:
        status = run(sys.argv[1:])
    except Exception:  # noqa: BLE001  A bug's traceback is printed too, but without secrets.
        print(masked(traceback.format_exc()), end="", file=sys.stderr)
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # A normal exit would wait for threads that are deep in a training step or an upload. All
    # files are written atomically, so nothing is lost by not waiting.
    os._exit(status)
