"""What judging costs as the miners grow in number, counted in function calls and not in time."""

import cProfile

from node.chain.keys import verify
from node.miner.local_model import LocalModel
from node.proof.inputs import RoundInputs, Updates
from node.proof.judge import Judge
from node.protocol.deciding import Facts
from node.protocol.head import Head
from node.protocol.record import Panel
from node.protocol.wire import digest_of, seal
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
    panel = Panel(validators=(validator,), reporters=(validator,))
    facts, updates = Facts(1, ZEROS, panel, arrivals, ((4, ZEROS),)), Updates(manifests, stored.get)
    judge = Judge(corpus, toy.Bigram(), verify)
    with cProfile.Profile() as profile:
        draft = judge.draft(RoundInputs(Head(run), state, facts, updates))
        record, state = draft.conclude(judge.trial(draft))
        stored |= zip(draft.digests, draft.pieces, strict=True)
        head = Head(run, seal(record, key("v")))
        assert len(judge.prober(head, state, updates, 2).probe_all()) == count
    return sum(entry.callcount for entry in profile.getstats()) / count


def test_an_update_costs_no_more_to_judge_in_a_crowd(tmp_path):
    few, many = (calls_for_each_update(tmp_path, count) for count in (32, 256))
    assert many <= 1.05 * few
