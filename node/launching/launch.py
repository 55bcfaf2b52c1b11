"""A launch from top to bottom. `Launch.carry_out` is the place to start reading.

The devnet runs in this process, and the genesis, the validator and the export are ordinary commands
in processes of their own. Each step leaves a file, by which a second launch knows to skip it.
"""

import asyncio
import json
import os
import re
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from node.chain.keys import Key
from node.concurrency import race
from node.config.files import load_recipe, validate
from node.config.schema import TrainingConfig
from node.config.sources import load_config
from node.daemon.startup import return_freed_memory
from node.devnet import server
from node.devnet.invites import namespace_of
from node.devnet.tokens import Tokens
from node.launching import setting_up
from node.launching.attendance import Attendance
from node.launching.home import RUN_REPO, WALLET, Home, Order, asked_in, data_stamp
from node.launching.progress import Progress, duration
from node.peers.identity import check_port
from node.protocol.amendments import NOTICE_ROUNDS
from node.protocol.errors import ConfigError, MusterError
from node.protocol.head import Head
from node.protocol.outlook import outlook_of
from node.protocol.reasons import Status
from node.protocol.units import MICRO
from node.rehearsal.processes import Children, failure_of
from node.results.node_folder import NodeFolder
from node.runs import privacy
from node.runs.opened_run import OpenedRun
from node.store.folder import Folder

USUAL_PORT = 9955
MAX_HOLD_SECONDS = 1800
"""How long the chain waits for a node that is connected and busy."""
MOST_FRUITLESS_ROUNDS = 10
_POLL = 0.1
_SET_BY_LAUNCH = re.compile(
    r"(?i)MUSTER_(CONFIG|NETWORK|FOLDER|DATA|(RUN|WALLET|HUB|CHAIN)__.*|P2P__(HOST|ANNOUNCE))"
    r"|CREDENTIALS_DIRECTORY"
)


class Launch:
    """Starts the run in a folder, or resumes the one that is there."""

    def __init__(self, order: Order, say: Callable[[str], None]) -> None:
        self._order, self._say = order, say
        self._home = home = Home(order.folder)
        for name in list(filter(_SET_BY_LAUNCH.fullmatch, os.environ)):
            del os.environ[name]  # They were meant for another run.
        self._settings = {k: v for k, v in os.environ.items() if k.upper().startswith("MUSTER_")}
        self._children, self._attendance = Children(), Attendance(order.wait)
        self._missed: set[str] = set()
        for path in order.data:
            if not (path.exists() or home.config.exists()):
                raise ConfigError(f"the data path {path} does not exist")
        if order.host:
            check_port(order.host, 0)
        self._notes = home.claim()

    def carry_out(self, run_async: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        """`run_async` runs a coroutine. Drafting comes before that, so Ctrl-C can end it."""
        home = self._home
        with Folder(home.outputs).locked():
            if home.model.exists() and not self._is_over():
                raise ConfigError(f"{home.model} is in the way of the run's result: move it")
            if home.config.exists():
                self._require_same_order()
            else:
                self._draft()
            if not home.model.exists():
                run_async(self._train_and_export())
        if (node := NodeFolder.find(home.node.path)) and (ledger := node.ledger()):
            self._say("\n".join(ledger.table()))
        self._say(f"The model is in {home.model}")

    def _draft(self) -> None:
        from node.launching.drafting import write_spec

        order, home = self._order, self._home
        self._say("Reading the model's description and the data")
        named = {"device": self._settings.get("MUSTER_TRAINING__DEVICE") or "auto"}
        device = validate(TrainingConfig, named, "MUSTER_TRAINING__DEVICE").device
        self._notes.asked, self._notes.data_stamp = asked_in(order), data_stamp(order)
        try:
            write_spec(order, self._hotkey(), device, self._say)
        except ConfigError as error:
            if not str(error).endswith("set data.column"):
                raise
            raise ConfigError(
                f"{error}, and for questions data.prompt, in a file for --spec. Or name the "
                "columns question and answer"
            ) from None
        home.keep(self._notes)
        return_freed_memory()

    def _hotkey(self) -> str:
        return Key.load_or_create(self._home.wallets, WALLET, "default").hotkey

    def _require_same_order(self) -> None:
        home = self._home
        amend = f"edit {home.spec} and run `muster amend`, or choose another --dir"
        for option, value in asked_in(self._order).items():
            if self._notes.asked.get(option) != value:
                raise ConfigError(
                    f"the run in {home.path} was launched with other {option}: {amend}"
                )
        if self._order.data and data_stamp(self._order) != self._notes.data_stamp:
            self._say(f"Note: the run keeps the data as it was. For the files of today, {amend}.")

    def _is_over(self) -> bool:
        node = NodeFolder.find(self._home.node.path)
        return bool(node and node.head().final)

    async def _train_and_export(self) -> None:
        home = self._home
        for private in (home.devnet, home.node.path):  # The folder may have been open to others.
            private.mkdir(mode=0o700, exist_ok=True)
        async with AsyncExitStack() as stack:
            address, blocks = await stack.enter_async_context(
                server.running(home.devnet, self._devnet_options())
            )
            stack.push_async_callback(self._children.stop)
            await race(asyncio.wait_for(blocks, None), self._steps(address))

    def _devnet_options(self) -> server.Options:
        """The port stays as it was, since partners' configs name it."""
        notes, port = self._notes, USUAL_PORT
        notes.host = str(self._order.host or notes.host)
        with suppress(ConfigError):
            port = urlsplit(server.address_of(self._home.devnet)).port or port
        try:
            check_port(ip_address(notes.host), port)
        except ConfigError as error:
            if notes.secrets:
                raise ConfigError(f"{error}. The partners' invites name that port") from None
            port = 0
        self._home.keep(notes)
        netuid = load_recipe(self._home.spec).netuid if not self._home.config.exists() else 1
        gate = self._attendance
        return server.Options(notes.host, port, netuid, max_hold=MAX_HOLD_SECONDS, gate=gate)

    async def _steps(self, address: str) -> None:
        home, notes = self._home, self._notes
        if home.config.exists():
            setting_up.move_config(home, address, notes.host)
        else:
            await self._publish(address)
        await self._train()
        self._say("Writing the best round's model")
        made = await self._command("export", "--config", home.config, "--best", "--out", home.model)
        if not made["round"]:
            self._say("Warning: no round lowered the held-out loss, so this is the starting model.")
        self._say(f"Round {made['round']} was the best, with a held-out loss of {made['loss']:.4f}")
        # A slower partner may still be fetching the last round.
        await self._until(lambda: self._attendance.is_alone, self._order.wait)

    async def _publish(self, address: str) -> None:
        home, tokens = self._home, Tokens.in_folder(self._home.devnet)
        self._attendance.is_held = False  # A registration takes a few blocks.
        await setting_up.register(address, tokens, self._hotkey())
        self._attendance.is_held = True
        is_open = ip_address(self._notes.host).is_loopback
        self._say(privacy.readers(load_recipe(home.spec), is_open))
        self._say("Loading the model, and measuring its loss")
        where = "--repo", RUN_REPO, "--network", address
        made = await self._command("genesis", home.spec, *where, MUSTER_HUB__TOKEN=tokens.host)
        draft = home.config.with_name(".validator.toml.partial")
        setting_up.write_config(
            draft, setting_up.settings(home, address, self._notes.host, made["run"])
        )
        await setting_up.share_data(home, load_config(draft))
        home.node.shared_data.mkdir(exist_ok=True)
        draft.replace(home.config)

    async def _train(self) -> None:
        home, order, config = self._home, self._order, load_config(self._home.config)
        await self._until(lambda: not home.node.in_use(), 30)  # That of a killed launch is ending.
        with Folder(home.outputs).scratch() as scratch:
            run = (await OpenedRun.open(config, scratch)).run
        progress = Progress(run, home.node, self._say)
        head = progress.head
        await setting_up.invite(home, self._notes, config, order.partners or 0, self._say)
        expected = 0 if head.record else len(self._notes.secrets)
        if expected and order.wait:
            self._say(f"The run starts once they are here, or in {duration(order.wait)}.")
        resumed = f"Resuming after round {head.shown_round}" if head.record else "round 0"
        self._say(f"{resumed}  held-out loss {head.loss / MICRO:.4f}")
        self._attendance.expect(_partners_in(head), expected)
        output = home.outputs / "validator.txt"
        output.unlink(missing_ok=True)
        node = self._children.start(["validator", "--config", home.config], output, self._settings)
        is_ending = False
        while True:
            status = node.poll()
            progress.update()
            self._pace(progress)
            if status is not None:
                break
            if not is_ending and (cause := _cause_to_end(progress)):
                self._say(f"Ending the run early. {cause}.")
                await setting_up.end_run(config)
                is_ending = True
            if progress.fruitless >= MOST_FRUITLESS_ROUNDS and not is_ending:
                raise MusterError(
                    f"{progress.fruitless} rounds in a row had no update or no decision: mend what "
                    f"{home.node.log} names, and launch again"
                )
            await asyncio.sleep(_POLL)
        if not self._is_over():
            raise failure_of(status, "the validator", output)

    def _pace(self, progress: Progress) -> None:
        attendance = self._attendance
        attendance.is_held, attendance.is_slow = not progress.has_started, progress.is_resting
        if progress.head.final:
            attendance.dismiss()
        for name in attendance.missed - self._missed:
            self._say(f"Waiting up to {duration(self._order.wait)} for {name} to come back")
        self._missed = attendance.missed

    async def _command(self, *arguments: object, **settings: str) -> dict[str, Any]:
        """Run `muster ARGUMENTS --json`, and return its result."""
        (output := self._home.outputs / f"{arguments[0]}.txt").unlink(missing_ok=True)
        child = self._children.start([*arguments, "--json"], output, settings)
        while (status := child.poll()) is None:
            await asyncio.sleep(_POLL)
        if status:
            raise failure_of(status, str(arguments[0]), output)
        text = output.read_text(errors="replace")
        result: dict[str, Any] = json.JSONDecoder().raw_decode(text, f"\n{text}".rindex("\n{"))[0]
        return result

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await asyncio.sleep(_POLL)


def _partners_in(head: Head) -> list[str]:
    """The namespaces of the invited nodes that took part in this round."""
    entries = head.record.body.entries if head.record and not head.final else ()
    alive = (e.finding for e in entries if e.verdict.status is not Status.NOT_ALIVE)
    return [
        namespace_of(each.uid, each.hotkey) for each in alive if each.hotkey != head.run.spec.owner
    ]


def _cause_to_end(progress: Progress) -> str | None:
    """An end cannot be undone, so a fault of the machine, which brings no updates, is no cause."""
    rise, head = progress.curve.rise, progress.head
    is_judged = head.record and any(entry.finding.manifest for entry in head.record.body.entries)
    if progress.fruitless >= MOST_FRUITLESS_ROUNDS and is_judged and not progress.is_void:
        return f"The updates of {progress.fruitless} rounds in a row were of no use"
    # An amendment would come too late for a run that is nearly over.
    if rise and outlook_of(head, head.round + 1).rounds_left > NOTICE_ROUNDS:
        return f"The held-out loss {rise.removeprefix('it ')}"
    return None
