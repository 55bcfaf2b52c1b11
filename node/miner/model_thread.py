"""The one thread that works on a miner's local model, as torch keeps memory for each thread."""

from node.concurrency import OwnThread

on_model_thread = OwnThread("steps")
