"""What the fork server imports once, so that no command that it forks has to.

Importing torch, transformers and hivemind costs seconds of CPU time, which a swarm on one machine
would otherwise pay for every node. Forking is safe only while there is one thread, so none of these
modules may start one or compute with torch.
"""

import gc
import signal
from importlib import import_module

MODULES = (
    "transformers.models.llama.modeling_llama",
    "node.daemon.process",
    "node.peers.transport",
    "node.rehearsal.adversaries",
    "node.runs.genesis",
    "node.training.gradients",
    "node.training.trainer",
)

signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the process that runs the swarm.
# Imports leave little garbage, and looking for it would take a good part of their time.
gc.disable()
for module in MODULES:
    import_module(module)
# The children's collectors skip frozen objects, and so leave their memory pages shared.
gc.freeze()
gc.enable()
