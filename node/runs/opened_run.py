"""What each of the owner's commands starts from: a node config, and the run that it names."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from node.chain.connection import Connection
from node.chain.keys import Key, verify
from node.chain.subtensor import SubtensorChain
from node.config.schema import NodeConfig, secret
from node.daemon.startup import load_key
from node.data.tokens import Tokenizer
from node.hub.client import HubClient
from node.ports import Chain
from node.protocol.errors import ConfigError, Malformed, NeedsOperator, Refused
from node.protocol.run import Run, must_migrate
from node.publishing import archive, notices
from node.results.decided_rounds import DecidedRounds
from node.results.node_folder import NodeFolder
from node.results.published import Published, validators_repos
from node.runs.live import Live, read_live


@dataclass(frozen=True)
class OpenedRun:
    """A published run as this machine sees it. Its tokenizer lies in `description`."""

    config: NodeConfig
    hub: HubClient
    run: Run
    description: Path

    @classmethod
    async def open(cls, config: NodeConfig, scratch: Path) -> "OpenedRun":
        if not (opened := await cls.of_any_protocol(config, scratch)).run.is_current:
            raise must_migrate(opened.run)
        return opened

    @classmethod
    async def of_any_protocol(cls, config: NodeConfig, scratch: Path) -> "OpenedRun":
        options, wanted = config.hub, config.run
        hub = HubClient(options.endpoint, secret(options.token), options.timeout, patient=True)
        folder = scratch / wanted.id
        try:
            run = await archive.download_description(hub, wanted.repo, wanted.id, folder)
        except NeedsOperator:
            raise
        except (Refused, Malformed) as error:
            raise ConfigError(f"cannot get run {wanted.id[:12]}: {error}") from None
        return cls(config, hub, run, folder)

    @property
    def scratch(self) -> Path:
        return self.description.parent

    async def with_posted_amendments(self) -> Run:
        run = self.run
        with suppress(Malformed):
            async for further in notices.posted_amendments(self.hub, run, 0, verify, self.scratch):
                run = further
        return run

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.of_run(self.run.spec.genesis, self.description)

    def owners_key(self) -> Key:
        if not (owner := self.run.spec.owner):
            raise ConfigError(
                f"run {self.run.id[:12]} names no owner, so nobody can steer it: "
                "start a new run from its checkpoint, which has one by default"
            )
        if (key := load_key(self.config)).hotkey != owner:
            raise ConfigError(f"the run's owner is {owner}, but [wallet] holds {key.hotkey}")
        return key

    def connect(self) -> Connection:
        config, chain = self.config, self.config.chain
        return Connection([config.network, *chain.fallbacks], chain.timeout, config.chain_token)

    async def live(self, connection: Connection) -> Live:
        return await read_live(self.hub, self._chain(connection), self.run, self.scratch)

    async def published(self, chain: Chain) -> Published:
        """What this node's repo, the run's and the validators' hold of the run."""
        published = Published(self.hub, self.run, self.scratch)
        own = self.config.hub.repo, self.config.run.repo
        await published.add_those_that_answer([*own, *await validators_repos(chain, self.run)])
        return published

    async def decided_rounds(self, connection: Connection) -> DecidedRounds:
        published = await self.published(self._chain(connection))
        node = NodeFolder.find(self.config.folder, self.run.id)
        return DecidedRounds(self.run, node, published, self.scratch)

    def _chain(self, connection: Connection) -> Chain:
        return SubtensorChain(connection, self.run.spec.netuid, self.run.id)
