"""What the commands say of a stored run. `fixtures/answers.json.xz` has what release 2 said."""

import hashlib
import json

from safetensors.numpy import load_file

from tests.stored.reopening import LAST_ROUND, PUBLISHED_REPO, data_of, muster_json


def weights_digest(folder):
    tensors = load_file(folder / "model.safetensors")
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def explained(folder, *source):
    """Every round of every UID."""
    uids = json.loads((folder / "checkpoint/config.json").read_text())["all_reduce_scores"]
    return {uid: muster_json("explain", uid, *source, "--last", LAST_ROUND) for uid in uids}


def of_folders(folder):
    config = "--config", folder / "nodes/0/config.toml"
    return {
        "explain": explained(folder, *config),
        "ledger": muster_json("ledger", *config),
        "inspect": muster_json("inspect", folder / "checkpoint"),
        "audit": muster_json("audit", folder / "checkpoint"),
    }


def of_the_hub(folder, network):
    source = "--repo", PUBLISHED_REPO, "--network", network
    muster_json("export", *source, "--out", folder / "exported")
    measuring = "--data", data_of(folder), "--out", folder / "results.json"
    return {
        "explain": explained(folder, *source),
        "ledger": muster_json("ledger", *source),
        "export": weights_digest(folder / "exported"),
        "eval": muster_json("eval", PUBLISHED_REPO, "--network", network, *measuring),
    }
