"""The check of a node's data: that of the open round, and that which amendments will bring."""

import os
from pathlib import Path

from node.config.schema import NodeConfig
from node.daemon import startup
from node.daemon.equipment import data_access
from node.daemon.run_data import RunData
from node.doctor.report import Diagnosis, Result, passed
from node.protocol.amendments import data_of
from node.protocol.errors import ConfigError
from node.protocol.run import Run
from node.store.folder import Folder


def check(config: NodeConfig, run: Run, block: int, genesis: Path, scratch: Path) -> Diagnosis:
    startup.check_data(config)
    # Fill the node's own token cache if possible, so that its start need not tokenize again.
    folder = Folder(config.folder)
    if not (os.access(folder.path, os.W_OK) and folder.is_ours() and not folder.in_use()):
        config = config.model_copy(update={"folder": scratch})
    data = RunData(config, data_access(config, Folder(config.folder).tokens), run, genesis)
    now = run.round_at(block)
    data.open(spec := run.stage(now.number).spec)
    for stage in run.stages:
        if stage.first > now.number and data_of(stage.spec) != data_of(spec):
            try:
                data.open(spec := stage.spec)
            except ConfigError as error:
                lacking = f"the run has other data from round {stage.first}: {error}"
                return Diagnosis(Result.WARN, lacking, "Get it by then, or the node sits out.")
    return passed("the data and the tokenizer give the run's tokens")
