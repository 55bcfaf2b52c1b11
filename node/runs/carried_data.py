"""Reads the data of a run that is being migrated by today's rules, which give it other tokens."""

import shutil
from collections.abc import Hashable
from pathlib import Path

from node.daemon.equipment import data_access
from node.data.pinning import Pinned
from node.data.tokens import Tokenizer
from node.exchange.layout import Vector
from node.old_formats.data import repinned
from node.proof.losses import held_out_losses
from node.protocol.amendments import data_of
from node.protocol.spec import RunSpec
from node.runs.genesis import describe_anew
from node.runs.opened_run import OpenedRun
from node.store.checkpoint import base_of
from node.training.devices import any_device
from node.training.model import LanguageModel


class CarriedData:
    """Its methods block. `folder` becomes the earlier starting checkpoint, described anew."""

    def __init__(self, opened: OpenedRun, genesis: Path, folder: Path) -> None:
        self.folder, self._opened = folder, opened
        shutil.copytree(genesis, folder, copy_function=_copy_or_link)
        self._genesis = pinned = describe_anew(folder, opened.run.spec.genesis)
        self._tokenizer = Tokenizer.of_run(pinned, folder)
        self._read: dict[Hashable, Pinned] = {}

    def _pinned(self, spec: RunSpec) -> Pinned:
        if data_of(spec) not in self._read:
            tokenizers = self._opened.tokenizer(), self._tokenizer
            access = data_access(self._opened.config, None)
            self._read[data_of(spec)] = repinned(spec, *tokenizers, access)
        return self._read[data_of(spec)]

    def repin(self, spec: RunSpec) -> RunSpec:
        """One of the earlier run's specs, with today's digests of its data and its tokenizer."""
        data = self._pinned(spec)
        genesis = self._genesis.model_copy(update={"data": data.corpus.digest})
        return spec.model_copy(update={"data": data.spec, "genesis": genesis})

    def losses(self, spec: RunSpec, weights: Vector) -> tuple[int, dict[str, int]]:
        """On the sequences that the new run holds out of this earlier spec's data."""
        model = LanguageModel.load(base_of(self.folder, spec), any_device(), spec.lora)
        return held_out_losses(model, self._pinned(spec).corpus, weights)


def _copy_or_link(source: str, target: str) -> None:
    if source.endswith(".safetensors"):
        Path(target).symlink_to(Path(source).resolve())
    else:
        shutil.copyfile(source, target)
