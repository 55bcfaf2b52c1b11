"""Brings the model that a run spec names within reach of transformers.

transformers itself reads plain models from folders and from huggingface.co. A repo on another Hub,
such as a devnet's, is downloaded here, and adapters are merged into their base. A node's folder
stands for the last state that it has seen decided.
"""

import asyncio
import json
import re
from dataclasses import dataclass
from pathlib import Path

from node.data.lfs import refuse_lfs_pointers
from node.hub.client import HubClient
from node.protocol.errors import ConfigError, Malformed, NeedsOperator, Refused, printable
from node.protocol.run import tag
from node.protocol.spec import BYTES, ModelSpec
from node.results import export
from node.results.audit_checkpoint import audit_checkpoint
from node.results.finding_runs import find_run
from node.results.node_folder import NodeFolder
from node.store import checkpoint, history
from node.store.history import position_of, run_of_tag

MAX_FILE_BYTES = 100 << 30
_REPO = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DESCRIPTION = re.compile(r"\w[\w.-]*\.(json|jinja|txt|model)")
_WEIGHTS = re.compile(r"(adapter_)?model[\w.-]*\.safetensors")


@dataclass(frozen=True)
class Start:
    spec: ModelSpec
    """With only names that transformers can load."""
    revision: str | None
    """To be published: the tag of the checkpoint that was taken, or else as the owner gave it."""

    @property
    def base_is_public(self) -> bool:
        """Whether anyone can load the model under the name that its owner gave."""
        return not Path(self.spec.pretrained or "").is_absolute()


def fetch(spec: ModelSpec, hub: HubClient | None, scratch: Path, weights: bool = True) -> Start:
    """Without `weights`, only the config and the tokenizer are made ready."""
    fields, revision = spec.model_dump(), spec.revision
    for key in ("pretrained", "config", "tokenizer"):
        if isinstance(name := fields[key], str) and (key, name) != ("tokenizer", BYTES):
            main = key != "tokenizer" or name == spec.pretrained
            fetcher = _Fetcher(hub, scratch.resolve() / key, weights and key == "pretrained")
            fields[key] = fetcher.loadable(name, spec.revision if main else None)
            revision = fetcher.tag if key == "pretrained" and fetcher.tag else revision
    return Start(ModelSpec(**fields), revision)


def download(hub: HubClient, repo: str, revision: str, scratch: Path) -> Path:
    """A folder with a repo's model at one revision, as a plain model."""
    fetcher = _Fetcher(hub, scratch.resolve(), weights=True)
    folder = fetcher.download_from(hub, repo, revision, asyncio.run(hub.files(repo, revision)))
    return Path(fetcher.loadable(str(folder), None))


class _Fetcher:
    def __init__(self, hub: HubClient | None, scratch: Path, weights: bool) -> None:
        self._hub, self._scratch, self._weights = hub, scratch, weights
        self.tag: str | None = None

    def loadable(self, name: str, revision: str | None, adapters: bool = True) -> str:
        folder: Path | None = Path(name).resolve()
        if not Path(name).exists():
            if not _REPO.fullmatch(name):
                raise ConfigError(f"the model {name} is neither a folder nor a repo's name")
            folder = self._download(name, revision)
        if folder is None:
            return name
        if node := NodeFolder.find(folder):
            return str(self._state_of(node))
        refuse_lfs_pointers(folder, "*.json", *["*.safetensors", "base/*"] * self._weights)
        if not (folder / checkpoint.ADAPTER_CONFIG).is_file():
            return str(folder)
        if not adapters:
            raise ConfigError(f"{name} holds adapters, and so cannot be the base of others")
        if (folder / checkpoint.RUN).is_file():
            return str(self._merge_checkpoint(folder)) if self._weights else str(folder)
        return self._merge_adapters(folder)

    def _download(self, repo: str, revision: str | None) -> Path | None:
        """None for a plain model on huggingface.co, or for a name that is nowhere to be found."""
        from node.training import fresh

        hub, files = self._hub, None
        if hub and not hub.is_public:
            files = asyncio.run(_files(hub, repo))
        if files is None and fresh.names_adapters(repo, revision):
            self._hub = hub = hub if hub and hub.is_public else HubClient(None, None)
            files = asyncio.run(hub.files(repo))
        return None if not hub or files is None else self.download_from(hub, repo, revision, files)

    def download_from(
        self, hub: HubClient, repo: str, revision: str | None, files: list[str]
    ) -> Path:
        folder = self._scratch / "download"
        if checkpoint.RUN in files and (not revision or run_of_tag(revision)):
            asyncio.run(self._download_checkpoint(hub, repo, revision, folder))
        else:
            asyncio.run(self._download_model(hub, repo, revision or "main", folder))
        return folder

    async def _download_checkpoint(
        self, hub: HubClient, repo: str, wanted: str | None, folder: Path
    ) -> None:
        """Without a tag, the newest run's last checkpoint: an agreed one, if the repo has any."""
        run = await find_run(hub, repo, wanted and run_of_tag(wanted), self._scratch, tagged=True)
        held = history.checkpoints(run.id, await hub.tags(repo))
        at = position_of(wanted) if wanted else max(held, key=_agreed_first, default=(0, 0))
        self.tag = tag(run.id, *at)
        if at not in held:
            rounds = ", ".join(str(number) for number, _ in held[-12:])
            raise ConfigError(f"{repo} has no tag {self.tag}; its last rounds are {rounds}")
        if self._weights:
            await export.download(hub, repo, run, at, folder)
            audit_checkpoint(folder, lambda _: None, run.id)
        else:
            names = [checkpoint.CONFIG, checkpoint.RUN, *run.spec.genesis.files]
            await hub.download(repo, self.tag, names, folder, MAX_FILE_BYTES)

    async def _download_model(self, hub: HubClient, repo: str, revision: str, folder: Path) -> None:
        names = [
            name
            for name in await hub.files(repo, revision)
            if _DESCRIPTION.fullmatch(name)
            or name == checkpoint.RUN
            or (self._weights and _WEIGHTS.fullmatch(name))
        ]
        await hub.download(repo, revision, names, folder, MAX_FILE_BYTES)

    def _state_of(self, node: NodeFolder) -> Path:
        if not self._weights:
            return node.folder.genesis
        head = export.from_node(node, self._scratch / "checkpoint", out := self._scratch / "plain")
        self.tag = tag(head.run.id, head.round)
        return out

    def _merge_checkpoint(self, folder: Path) -> Path:
        run, out = checkpoint.read_run(folder), self._scratch / "merged"
        hub = self._hub or HubClient(None, None)
        base = asyncio.run(export.base_for(hub, run, folder, self._scratch / "genesis"))
        export.write_model(run, folder, base, out)
        return out

    def _merge_adapters(self, folder: Path) -> str:
        """Adapters that were trained elsewhere name their base in their config."""
        from node.training import fresh, plain

        try:
            config = json.loads(checkpoint.read_part(folder, checkpoint.ADAPTER_CONFIG))
            name, revision = str(config["base_model_name_or_path"]), config.get("revision")
        except (ValueError, KeyError, TypeError, Malformed) as error:
            raise ConfigError(f"the adapters name no base model: {printable(error)}") from None
        fetcher = _Fetcher(self._hub, self._scratch / "base", self._weights)
        base = ModelSpec(pretrained=fetcher.loadable(name, revision, False), revision=revision)
        own = (folder / "tokenizer.json").is_file()
        tokenizer = fresh.load_tokenizer(ModelSpec(pretrained=str(folder)) if own else base)
        tokenizer.save_pretrained(out := self._scratch / "merged")
        if self._weights:
            module = fresh.starting_model(base, tokenizer, 0).module
            generation = fresh.generation_config(module)
            module = plain.merged(plain.with_saved_adapters(module, folder))
            plain.save(module, out, "float32", 2000)
            (out / fresh.GENERATION_CONFIG).write_text(json.dumps(generation))
        return str(out)


def _agreed_first(at: tuple[int, int]) -> tuple[bool, tuple[int, int]]:
    return at[0] > 0 and at[1] == 0, at


async def _files(hub: HubClient, repo: str) -> list[str] | None:
    try:
        return await hub.files(repo) if "/" in repo else None
    except NeedsOperator:
        raise
    except Refused:
        return None
