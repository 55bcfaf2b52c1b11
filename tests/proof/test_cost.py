"""What judging costs as the miners grow in number, counted in function calls and not in time."""

import cProfile

from node.chain.keys import verify
from node.miner.local_model import LocalModel
from node.proof.inputs import RoundInputs
from node.proof.judge import Judge
from node.protocol.head import Head
from node.protocol.wire import digest_of
from tests.sim import toy
from tests.support import ZEROS, arrival, key


def calls_for_each_update(folder, count):
    corpus, validator = toy.corpus(), key("v").hotkey
    settings = {"scoring": {"max_updates": count}}
    run, state = toy.create(folder / str(count), corpus, [validator], **settings)
    arrivals, manifests, stored = [], {}, {}
    for uid in range(count):
        model = LocalModel(key(uid), toy.Bigram(), corpus, Head(run), state)
        model.step(1, 4, ZEROS)
        submission, pieces = model.submit(1)
        stored |= {digest_of(piece): piece for piece in pieces}
        manifests[submission.manifest.digest] = submission.manifest.body
        arrivals.append(arrival(uid, manifest=submission.manifest.digest))
    inputs = RoundInputs(Head(run), state, 1, ZEROS, arrivals, manifests, stored.get, {4: ZEROS})
    with cProfile.Profile() as profile:
        record = Judge(corpus, toy.Bigram(), verify).draft(inputs, validator).record
    assert all(entry.finding.probe for entry in record.entries)
    return sum(entry.callcount for entry in profile.getstats()) / count


def test_an_update_costs_no_more_to_judge_in_a_crowd(tmp_path):
    few, many = (calls_for_each_update(tmp_path, count) for count in (32, 256))
    assert many <= 1.05 * few
