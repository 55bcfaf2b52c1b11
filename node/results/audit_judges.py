"""The judge with which an audit redoes a round, on the data that the run had in that round."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from node.chain.keys import verify
from node.data.corpus import Corpus
from node.data.opening import DataAccess
from node.data.tokens import Tokenizer
from node.proof.judge import Judge
from node.protocol.amendments import data_of
from node.protocol.errors import ConfigError
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.results.audit_checkpoint import Say
from node.store.checkpoint import base_of


@dataclass(eq=False)
class Judges:
    """Loads the model once, and only if some round can be judged."""

    run: Run
    access: DataAccess
    genesis: Path
    say: Say

    def __post_init__(self) -> None:
        self._judge: Judge | None = None
        self._data: Hashable = None
        self._has_data = False

    def for_spec(self, spec: RunSpec) -> Judge | None:
        """None without that data. An owner may have replaced data, so the rest is still judged."""
        if data_of(spec) != self._data:
            self._data, self._has_data = data_of(spec), False
            if self.access.path or not spec.data.is_local:
                try:
                    tokenizer = Tokenizer.of_run(self.run.spec.genesis, self.genesis)
                    self._use(self.access.for_spec(spec, tokenizer))
                except ConfigError as error:
                    if not spec.owner:
                        raise
                    self.say(f"not checked: the rounds on data {spec.genesis.data[:12]}: {error}")
        return self._judge if self._has_data else None

    def _use(self, corpus: Corpus) -> None:
        from node.training.devices import any_device
        from node.training.gradients import GradientMeter
        from node.training.model import LanguageModel

        if not self._judge:
            spec = self.run.spec
            model = LanguageModel.load(base_of(self.genesis, spec), any_device(), spec.lora)
            self._judge = Judge(corpus, GradientMeter(model), verify)
        self._judge.use(corpus)
        self._has_data = True
