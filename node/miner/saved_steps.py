"""The local model of a miner that is told to stop, so that it goes on from its last step."""

from node.miner.local_model import LocalModel
from node.miner.saved_work import optimizer_tensors, restore_optimizer
from node.protocol.messages import Claim
from node.protocol.wire import Digest, Hotkey, Model, parse
from node.store.folder import Folder


class _Steps(Model):
    """What the saved weights are."""

    signer: Hotkey
    parent: Digest
    claim: Claim


def save_steps(folder: Folder, model: LocalModel) -> None:
    """The weights are saved first and alone, in case the machine is taken away before the rest."""
    if not model.claim:
        return
    steps = _Steps(signer=model.signer.hotkey, parent=model.head.digest, claim=model.claim)
    note, weights = steps.model_dump_json().encode(), {"weights": model.trainer.weights()}
    folder.save_steps(weights, note)
    folder.save_steps(weights | {"residual": model.residual} | optimizer_tensors(model), note)


def restore_steps(folder: Folder, model: LocalModel) -> None:
    """For a local model that has just been made, and has been given its last submission."""
    if not folder.steps.exists():
        return
    tensors, note = folder.load_steps()
    steps, submitted = parse(_Steps, note), model.claim
    is_on_this_state = (steps.signer, steps.parent) == (model.signer.hotkey, model.head.digest)
    if is_on_this_state and steps.claim[: len(submitted)] == submitted:
        model.trainer.set_weights(tensors["weights"])
        model.claim = steps.claim
        if "residual" in tensors:
            model.residual = tensors["residual"]
            restore_optimizer(model, tensors)
