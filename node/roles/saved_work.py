"""A miner's work as of its last submission, so that a restart costs it only the steps since."""

from node.protocol.messages import Manifest
from node.protocol.wire import unseal
from node.roles.context import Node
from node.roles.worker import Submission, Worker, averaged

_OPTIMIZER = "optimizer/"


def save_work(node: Node, worker: Worker) -> None:
    submission = worker.submission
    assert submission
    tensors = {_OPTIMIZER + name: t for name, t in worker.learner.optimizer_state().items()}
    tensors |= {
        "weights": submission.weights,
        "residual": worker.residual,
        "next_residual": submission.residual,
    }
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
    submission = Submission(manifest, tensors["weights"], tensors["next_residual"])
    if manifest.body.parent == worker.head.digest:
        worker.learner.set_weights(submission.weights)
        worker.claim, worker.residual = manifest.body.claim, tensors["residual"]
        worker.submission = submission
    elif worker.head.record and averaged(submission, worker.head.record.body):
        worker.residual = submission.residual
