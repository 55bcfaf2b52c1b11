"""A miner's work as of its last submission, so that a restart costs it only the steps since."""

from node.mining.local_model import LocalModel, Submission, averaged
from node.protocol.messages import Manifest
from node.protocol.wire import Verify, unseal
from node.reduce.exchange import exchange_for
from node.reduce.layout import Vector
from node.reduce.vectors import strides
from node.store.database import Database
from node.store.files import Tensors
from node.store.folder import Folder

_OPTIMIZER = "optimizer/"


def save_work(folder: Folder, database: Database, model: LocalModel) -> None:
    submission = model.submission
    assert submission
    tensors = {_OPTIMIZER + name: t for name, t in model.trainer.optimizer_state().items()}
    tensors |= {"residual": model.residual, "next_residual": submission.residual}
    # With any other codec, the weights can be worked out from the update and the two residuals.
    if exchange_for(model.run, submission.manifest.body.round).thin:
        tensors["weights"] = submission.weights
    database.flush(submission.manifest.body.round)
    folder.save_work(tensors, submission.manifest.raw)


def restore_work(folder: Folder, database: Database, verify: Verify, model: LocalModel) -> None:
    """For a local model that has just been made, on the state that was loaded from disk."""
    if not folder.work.exists():
        return
    tensors, raw = folder.load_work()
    manifest = unseal(Manifest, raw, verify)
    if (manifest.body.run, manifest.body.signer) != (model.run.id, model.signer.hotkey):
        return
    model.trainer.set_optimizer_state(
        {
            name.removeprefix(_OPTIMIZER): t
            for name, t in tensors.items()
            if name.startswith(_OPTIMIZER)
        }
    )
    record, left = model.head.record, tensors["next_residual"]
    if manifest.body.parent == model.head.digest:
        weights = (
            tensors["weights"]
            if "weights" in tensors
            else _submitted_weights(database, model, manifest.body, tensors)
        )
        model.trainer.set_weights(weights)
        model.claim, model.residual = manifest.body.claim, tensors["residual"]
        model.submission = Submission(manifest, weights, left)
    elif record and averaged(manifest, record.body):
        model.residual = left


def _submitted_weights(
    database: Database, model: LocalModel, manifest: Manifest, tensors: Tensors
) -> Vector:
    exchange = exchange_for(model.run, manifest.round)
    update = exchange.decoded(lambda index: database.piece(manifest.pieces[index]))
    change = exchange.change_behind(update, tensors["residual"], tensors["next_residual"])
    weights = model.state.allocator.blank(len(change))
    for where in strides(len(weights)):
        weights[where] = model.state.weights[where] - change[where]
    return weights
