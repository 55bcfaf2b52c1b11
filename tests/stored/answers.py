"""What the commands say of a stored run. `fixtures/answers.json.xz` has what release 2 said."""

import hashlib
import json

from safetensors.numpy import load_file

from tests.stored.reopening import LAST_ROUND, PUBLISHED_REPO, data_of, muster_json


def weights_digest(folder):
    tensors = load_file(folder / "model.safetensors")
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def judged(answer):
    """Without the one key that is new. An earlier release left nothing to be judged later."""
    assert not answer.pop("to_judge")
    return answer


def ledger(*source):
    return judged(muster_json("ledger", *source))


def explained(folder, *source):
    """Every round of every UID."""
    uids = json.loads((folder / "checkpoint/config.json").read_text())["all_reduce_scores"]
    told = {uid: muster_json("explain", uid, *source, "--last", LAST_ROUND) for uid in uids}
    return {uid: list(map(judged, rounds)) for uid, rounds in told.items()}


def of_folders(folder):
    config = "--config", folder / "nodes/0/config.toml"
    return {
        "explain": explained(folder, *config),
        "ledger": ledger(*config),
        "inspect": muster_json("inspect", folder / "checkpoint"),
        "audit": muster_json("audit", folder / "checkpoint"),
    }


def of_the_hub(folder, network):
    source = "--repo", PUBLISHED_REPO, "--network", network
    muster_json("export", *source, "--out", folder / "exported")
    measuring = "--data", data_of(folder), "--out", folder / "results.json"
    return {
        "explain": explained(folder, *source),
        "ledger": ledger(*source),
        "export": weights_digest(folder / "exported"),
        "eval": muster_json("eval", PUBLISHED_REPO, "--network", network, *measuring),
    }
