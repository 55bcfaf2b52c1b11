"""Loads the data and the models that a node needs for its role."""

from node.config import NodeConfig
from node.data.corpus import Corpus
from node.proof.examiner import Examiner
from node.proof.prober import Prober
from node.protocol.spec import Run
from node.protocol.wire import Verify
from node.reduce.exchange import Exchange
from node.reduce.state import State
from node.roles.member import Equipment
from node.store.folder import Folder


def trains(config: NodeConfig, validator: bool) -> bool:
    return not validator if config.training.enabled is None else config.training.enabled


def equip(
    config: NodeConfig, validator: bool, run: Run, genesis: State, verify: Verify
) -> Equipment:
    if not (config.data and (validator or trains(config, validator))):
        return Equipment(genesis)
    folder, options = Folder(config.folder), config.training
    corpus = Corpus.for_run(run, config.data, folder.genesis)

    # These take seconds to import, so all that can be wrong without them is checked first.
    import torch

    from node.training.devices import has_bf16, pick_device
    from node.training.model import LanguageModel
    from node.training.trainer import Trainer

    if options.threads:
        torch.set_num_threads(options.threads)
    device = pick_device(options.device)
    learner = examiner = None
    if trains(config, validator):
        bf16 = has_bf16(device) if options.precision == "auto" else options.precision == "bf16"
        model = LanguageModel.load(folder.genesis, device)
        learner = Trainer(model, run.spec.training, options.micro_batch, bf16)
    if validator:
        prober = Prober(run, corpus, LanguageModel.load(folder.genesis, device))
        examiner = Examiner(Exchange(run.spec.exchange, genesis.layout.size), prober, verify)
    return Equipment(genesis, corpus, learner, examiner)
