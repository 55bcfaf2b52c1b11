"""A miner's work as of its last submission, so that a restart costs it only the steps since."""

from node.protocol.messages import Manifest
from node.protocol.wire import unseal
from node.reduce.layout import Vector
from node.reduce.vectors import strides
from node.roles.context import Node
from node.roles.worker import Submission, Worker, averaged
from node.store.files import Tensors

_OPTIMIZER = "optimizer/"


def save_work(node: Node, worker: Worker) -> None:
    submission = worker.submission
    assert submission
    tensors = {_OPTIMIZER + name: t for name, t in worker.learner.optimizer_state().items()}
    tensors |= {"residual": worker.residual, "next_residual": submission.residual}
    if worker.exchange.thin:  # Otherwise the update and the residuals tell what the weights were.
        tensors["weights"] = submission.weights
    node.database.flush(submission.manifest.body.round)
    node.folder.save_work(tensors, submission.manifest.raw)


def restore_work(node: Node, worker: Worker) -> None:
    """The worker must be fresh, and on the saved state."""
    if not node.folder.work.exists():
        return
    tensors, raw = node.folder.load_work()
    manifest = unseal(Manifest, raw, node.verify)
    if (manifest.body.run, manifest.body.signer) != (node.run.id, node.hotkey):
        return
    worker.learner.set_optimizer_state(
        {
            name.removeprefix(_OPTIMIZER): t
            for name, t in tensors.items()
            if name.startswith(_OPTIMIZER)
        }
    )
    record, left = worker.head.record, tensors["next_residual"]
    if manifest.body.parent == worker.head.digest:
        weights = (
            tensors["weights"]
            if "weights" in tensors
            else _weights(node, worker, manifest.body, tensors)
        )
        worker.learner.set_weights(weights)
        worker.claim, worker.residual = manifest.body.claim, tensors["residual"]
        worker.submission = Submission(manifest, weights, left)
    elif record and averaged(manifest, record.body):
        worker.residual = left


def _weights(node: Node, worker: Worker, manifest: Manifest, tensors: Tensors) -> Vector:
    update = worker.exchange.decoded(lambda index: node.database.piece(manifest.pieces[index]))
    change = worker.exchange.change_behind(update, tensors["residual"], tensors["next_residual"])
    weights = worker.state.allocator.blank(len(change))
    for where in strides(len(weights)):
        weights[where] = worker.state.weights[where] - change[where]
    return weights
