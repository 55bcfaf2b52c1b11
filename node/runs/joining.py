"""The steps of `muster join`. Each can be repeated, so a join that broke off is run again."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from shlex import join

from pydantic import SecretStr

from node.chain.keys import Key
from node.config.schema import NodeConfig
from node.config.sources import load_config, trace_config
from node.config.template import render
from node.daemon import startup
from node.daemon.equipment import folder_of
from node.failures.retries import at_start
from node.observe.events import Event
from node.protocol.errors import ConfigError
from node.publishing import shared_data
from node.results.node_folder import NodeFolder
from node.runs import invite_client
from node.runs.invite import Invite
from node.runs.opened_run import OpenedRun
from node.store.files import write_bytes
from node.store.folder import Folder
from node.store.moves import read_moves

_FROM_THE_INVITE = ("network", "run.repo", "run.id", "hub.endpoint", "hub.data_endpoint")


@dataclass(frozen=True)
class Joined:
    config: NodeConfig
    how_to_register: list[str]
    """The btcli commands, if the hotkey still lacks a UID."""
    awaits_permit: bool = False


@dataclass(frozen=True)
class Joining:
    """`chosen` holds the partner's own settings, by their dotted keys."""

    invite: Invite
    file: Path
    chosen: Mapping[str, object]
    say: Callable[[str], None]

    def has_run(self) -> bool:
        """Whether an earlier join has set this machine up, and its node has started since."""
        if not self.file.exists():
            return False
        config = load_config(self.file)
        runs = config.run.id, *(move.left for move in read_moves(config.folder))
        is_same = config.network == self.invite.network and self.invite.run in runs
        return is_same and Folder(config.folder).pid.exists()

    def has_finished(self) -> bool:
        """Whether the node has seen its run to the end. A launched run's devnet is gone by then."""
        config = load_config(self.file)
        node = NodeFolder.find(config.folder, config.run.id)
        return bool(node and node.head().final and not config.run.follow_successor)

    async def set_up_patiently(self, scratch: Path) -> Joined:
        """Waits for a network that is not up yet."""
        return await at_start(self._report, "joining", lambda: self.set_up(scratch))

    def _report(self, event: Event) -> None:
        self.say(event.text())

    async def set_up(self, scratch: Path) -> Joined:
        """This machine's settings are checked before the invite is used up.

        The run is read only afterwards, since a devnet may show nothing without the invite's token.
        """
        settings = self._settings()
        config = self._trial(settings)
        with folder_of(config).locked():
            key = self._hotkey(config)
            if self.invite.secret:
                welcome = await invite_client.redeem(config.network, self.invite.secret, key)
                self.say(f"Registered {key.hotkey} as UID {welcome.uid}")
                settings["hub.token"], config.hub.token = welcome.token, SecretStr(welcome.token)
                if self.invite.role == "validator":
                    settings["hub.repo"] = f"{welcome.namespace}/model"
                if "data" not in settings:
                    folder = os.environ.get("MUSTER_FOLDER") or str(settings["folder"])
                    settings["data"] = str(Folder(Path(folder)).shared_data)
            run = (await OpenedRun.open(config, scratch)).run
            self.say(f"Run {run.spec.name}, {run.id[:12]}, at {config.network}")
            if not self.file.exists():
                write_bytes(self.file, render(self.invite.role, settings).encode(), mode=0o600)
                self.say(f"Wrote {self.file}")
            return await self._fetch(await OpenedRun.open(load_config(self.file), scratch), key)

    def _settings(self) -> dict[str, object]:
        invite = self.invite
        named = invite.network, invite.repo, invite.run, invite.hub, invite.data_hub
        settings = dict(self.chosen)
        settings |= {
            key: value for key, value in zip(_FROM_THE_INVITE, named, strict=True) if value
        }
        if not (invite.is_for_this_machine or "p2p.announce" in settings):
            if invite.role == "validator":
                raise ConfigError("miners must reach a validator: give --announce IP")
            settings["p2p.inbound"] = False
        return settings

    def _trial(self, settings: Mapping[str, object]) -> NodeConfig:
        """The config as the node will read it, with this environment's variables."""
        if self.file.exists():
            config, sources = trace_config(self.file)
            if (config.network, config.run.id) != (self.invite.network, self.invite.run):
                raise ConfigError(f"{self.file} is for another run: name a new file with --config")
            if self.invite.secret and not config.hub.token:
                raise ConfigError(f"{self.file} exists: name a new file with --config")
            self.say(f"Keeping {self.file} as it is")
        else:
            text = render(self.invite.role, settings)
            try:
                write_bytes(trial := self.file.with_name(f".{self.file.name}.trial"), text.encode())
            except OSError as error:
                raise ConfigError(f"cannot create {self.file}: {error.strerror}") from None
            try:
                config, sources = trace_config(trial)
            finally:
                trial.unlink()
        # A token that is meant for one Hub must not go to whichever other the invite names.
        own_hub = self.invite.secret or self.invite.hub or self.invite.network.startswith("http")
        for name in (*_FROM_THE_INVITE, *["hub.token", "chain.token"] * bool(own_hub)):
            if sources.get(name, "file") != "file":
                variable = "MUSTER_" + name.upper().replace(".", "__")
                raise ConfigError(f"{variable} would override the invite: unset it")
        if "data" in self.chosen:
            startup.check_data(config)
        return config

    def _hotkey(self, config: NodeConfig) -> Key:
        wallet = config.wallet
        if not (wallet.hotkey_file or wallet.keyfile.exists()):
            Key.generate().save(wallet.path, wallet.name, wallet.hotkey)
            self.say(f"Made the hotkey {wallet.keyfile}. Keep a copy: your credit belongs to it.")
        return startup.load_key(config)

    async def _fetch(self, opened: OpenedRun, key: Key) -> Joined:
        config, folder = opened.config, folder_of(opened.config)
        self.say("Fetching the model")
        await startup.load_genesis(config, folder, opened.hub, self._report)
        async with opened.connect() as connection:
            live = await opened.live(connection)
            final_by = live.subnet.block + live.settings.finality_lag + 1
            while self.invite.secret and key.hotkey not in live.subnet.by_hotkey:
                if live.subnet.block >= final_by:
                    raise ConfigError("the devnet's chain does not show the registration")
                await connection.wait(live.subnet.block + 1)
                live = await opened.live(connection)
        if config.data == folder.shared_data:
            self.say("Fetching the data")
            folder.shared_data.mkdir(exist_ok=True)
            if not await shared_data.fetch(opened.hub, config, opened.run, live.specs_ahead):
                self.say(f"The devnet lacks some of it. Put the owner's copy in {config.data}.")
        if me := live.subnet.by_hotkey.get(key.hotkey):
            return Joined(config, [], bool(self.invite.secret and me.stake and not me.permit))
        return Joined(config, _registration(config, opened.run.spec.netuid))


def _registration(config: NodeConfig, netuid: int) -> list[str]:
    wallet = config.wallet
    where = ["--wallet", wallet.name, "--wallet-path", str(wallet.path)]
    register = [
        "btcli",
        "subnets",
        "register",
        "--netuid",
        str(netuid),
        "--network",
        config.network,
    ]
    commands = [[*register, *where, "--wallet-hotkey", wallet.hotkey]]
    if not (wallet.path / wallet.name / "coldkeypub.txt").exists():
        commands.insert(0, ["btcli", "wallet", "new-coldkey", *where])
    return list(map(join, commands))
