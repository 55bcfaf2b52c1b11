"""The held-out loss of a repo's tags."""

import re
import shutil
from collections.abc import Callable, Hashable
from pathlib import Path

from node.data.corpus import Corpus
from node.data.opening import DataAccess
from node.data.pinning import pin
from node.data.tokens import Tokenizer
from node.exchange.state import flatten
from node.hub.client import HubClient
from node.old_formats.data import OTHER_HELD_OUT, to_measure_on
from node.proof.losses import held_out_loss
from node.protocol.amendments import data_of
from node.protocol.errors import ConfigError, Malformed
from node.protocol.head import Head
from node.protocol.run import Run
from node.protocol.spec import DataSpec, RunSpec
from node.protocol.units import MICRO
from node.protocol.wire import MAX_DOCUMENT_BYTES
from node.publishing import archive
from node.results.loss_curves import tag_order
from node.results.published import read_record
from node.store import checkpoint
from node.store.weights import read_weights
from node.training.devices import pick_device
from node.training.model import LanguageModel

MAX_FILE_BYTES = 100 << 30


def every_nth(tags: list[str], step: int) -> list[str]:
    """Every `step`th tag, counted from the first, and the last as well."""
    ordered = sorted(tags, key=tag_order)
    return list(dict.fromkeys(ordered[::step] + ordered[-1:]))


class Evaluator:
    """Downloads one tag at a time for `muster eval`, and measures its loss."""

    def __init__(
        self,
        hub: HubClient,
        data: DataAccess,
        plain: DataSpec,
        device: str,
        scratch: Path,
        say: Callable[[str], None],
    ) -> None:
        """`plain` says how to cut the data for a repo that is no muster run."""
        self._hub, self._data, self._plain, self._say = hub, data, plain, say
        self._device, self._scratch = pick_device(device), scratch
        self._model: tuple[str, LanguageModel] | None = None
        self._corpus: tuple[Hashable, Corpus] | None = None

    async def loss(self, repo: str, tag: str) -> float:
        folder, files = self._scratch / "tag", await self._hub.files(repo, tag)
        try:
            if checkpoint.RUN in files:
                return await self._of_run(repo, tag, folder, checkpoint.RECORD in files)
            return await self._of_model(repo, tag, files, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def _of_run(self, repo: str, tag: str, folder: Path, has_record: bool) -> float:
        """Measure a muster checkpoint as its validators do, on the run's held-out sequences."""
        run = await archive.download_run(self._hub, repo, None, tag, folder)
        head = Head(run)
        if run.spec.owner and has_record:  # It carries the amendments, which can change the data.
            await self._hub.download(repo, tag, [checkpoint.RECORD], folder, MAX_DOCUMENT_BYTES)
            head = Head(run, read_record(checkpoint.read_part(folder, checkpoint.RECORD), run))
        model, corpus = await self._equipment(head)
        await self._hub.download(repo, tag, run.spec.genesis.weights, folder, MAX_FILE_BYTES)
        tensors = read_weights(folder, run.spec.genesis.weights)[0]
        if any(n not in tensors or tensors[n].shape != shape for n, shape in model.layout.shapes):
            raise Malformed("it does not hold the run's tensors")
        return held_out_loss(model, corpus, flatten(model.layout, tensors)) / MICRO

    async def _equipment(self, head: Head) -> tuple[LanguageModel, Corpus]:
        run, genesis = head.run, self._scratch / "genesis"
        if not self._model or self._model[0] != run.id:
            self._model = self._corpus = None
            shutil.rmtree(genesis, ignore_errors=True)
            await archive.download_genesis(self._hub, run.spec.genesis.repo, run.id, genesis)
            checkpoint.check_base(genesis, run)
            base = checkpoint.base_of(genesis, run.spec)
            self._model = run.id, LanguageModel.load(base, self._device, run.spec.lora)
        spec = run.spec_in(max(1, head.round))
        if self._corpus is None or self._corpus[0] != data_of(spec):
            tokenizer = Tokenizer.of_run(run.spec.genesis, genesis)
            self._corpus = data_of(spec), self._open(run, spec, tokenizer)
        return self._model[1], self._corpus[1]

    def _open(self, run: Run, spec: RunSpec, tokenizer: Tokenizer) -> Corpus:
        if run.is_current:
            return self._data.for_spec(spec, tokenizer)
        corpus, same = to_measure_on(spec, tokenizer, self._data)
        if not same:
            self._say(OTHER_HELD_OUT)
        return corpus

    async def _of_model(self, repo: str, tag: str, files: list[str], folder: Path) -> float:
        if not self._data.path:
            raise ConfigError(
                f"{repo} is no muster run, so name the text to measure on with --data"
            )
        wanted = r"(config|tokenizer|model\.safetensors\.index)\.json|model[\w-]*\.safetensors"
        names = [name for name in files if re.fullmatch(wanted, name)]
        if "tokenizer.json" not in names or not any(n.endswith(".safetensors") for n in names):
            raise Malformed("it lacks tokenizer.json, or weights as safetensors")
        await self._hub.download(repo, tag, names, folder, MAX_FILE_BYTES)
        try:
            model, tokenizer = LanguageModel.load(folder, self._device), Tokenizer(folder)
        except Exception as error:  # noqa: BLE001  A stranger's files can fail in any way.
            raise Malformed(str(error)) from None
        spec = self._plain.model_copy(update={"path": str(self._data.path)})
        corpus = pin(spec, tokenizer, self._data).corpus
        return held_out_loss(model, corpus, model.weights()) / MICRO
