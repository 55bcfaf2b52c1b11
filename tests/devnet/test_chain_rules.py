"""The rules of Subtensor that the devnet's ledger follows."""

from contextlib import closing

import pytest

from node.chain import calls, storage
from node.chain.devnet import open_timelock
from node.devnet.chain_state import ChainState
from node.protocol.errors import Refused
from tests.stored.reopening import unpack


class Subnet:
    """A ledger whose hotkeys are named after their first UIDs, and whose writes are unsigned."""

    def __init__(self, *stakes, path=":memory:", **settings):
        self.ledger = ChainState(path, 1, "seed", lambda *_: True, **settings)
        for uid, stake in enumerate(stakes):
            self.ledger.register(str(uid), "cold", stake)

    def go_to(self, block):
        while self.ledger.head < block:
            self.ledger.seal()

    def stored(self):
        items = storage.settings_items(1)
        return storage.by_name(items, self.ledger.storage(items))

    def write(self, hotkey, call, **how):
        self.ledger.submit(str(hotkey), list(call), self.ledger.nonce(str(hotkey)), "", **how)

    def commit(self, hotkey):
        self.write(hotkey, calls.commitment_call(1, bytes(300)))

    def set_weights(self, hotkey, shares):
        row = calls.weights_row(shares, stored := self.stored())
        self.write(hotkey, calls.weights_call(1, row, stored, b"", open_timelock))

    def column(self, name):
        return self.ledger.metagraph(1, None)[name]

    def paid_at(self, block):
        self.go_to(block)
        return pytest.approx([each / 65535 for each in self.column("incentives")], abs=1e-4)


def test_by_default_finality_lags_and_weights_pay_only_after_their_reveal():
    subnet = Subnet(5, 0, 0)
    subnet.go_to(100)
    subnet.set_weights(0, {1: 0.25, 2: 0.75})
    assert subnet.ledger.final == 98
    assert subnet.paid_at(719) == [0, 0, 0]
    assert subnet.paid_at(720) == [0, 0.25, 0.75]


def test_open_weights_are_refused_under_commit_reveal():
    subnet = Subnet(5, 0)
    subnet.go_to(100)
    in_the_open = subnet.stored() | {"CommitRevealWeightsEnabled": False}
    call = calls.weights_call(1, [(1, 9)], in_the_open, b"", open_timelock)
    with pytest.raises(Refused, match="CommitRevealEnabled"):
        subnet.write(0, call)


def test_the_commitment_budget_is_renewed_with_the_tempo():
    subnet = Subnet(0, tempo=1000)
    for _ in range(10):
        subnet.commit(0)
    subnet.go_to(998)
    with pytest.raises(Refused, match="SpaceLimitExceeded"):
        subnet.commit(0)
    subnet.go_to(999)
    subnet.commit(0)


def test_a_permit_comes_at_the_epoch_and_weights_without_one_are_dropped_in_silence():
    subnet = Subnet(0, 0, 0)
    subnet.commit(0)
    subnet.ledger.register("0", "cold", 5)
    subnet.go_to(359)
    assert subnet.column("validator_permit") == [False] * 3
    subnet.go_to(360)
    assert subnet.column("validator_permit") == [True, False, False]
    subnet.set_weights(1, {2: 1})
    subnet.go_to(720)
    assert subnet.ledger.storage([storage.weights_item(1, 1)]) == [[]]


def test_self_weight_and_inactive_stake_are_masked_and_a_minority_is_clipped():
    subnet = Subnet(6, 4, 0, 0, commit_reveal=False, activity_cutoff=720)
    subnet.go_to(100)
    subnet.set_weights(0, {0: 0.9, 2: 0.1})
    subnet.go_to(700)
    subnet.set_weights(1, {3: 1})
    assert subnet.paid_at(720) == [0, 0, 1, 0]
    assert subnet.paid_at(1080) == [0, 0, 0, 1]


def test_a_full_subnet_evicts_the_lowest_emission_that_is_not_immune():
    subnet = Subnet(5, 0, 0, 0, commit_reveal=False, max_uids=4, immunity=300)
    subnet.go_to(100)
    subnet.set_weights(0, {1: 0.5, 2: 0.2, 3: 0.3})
    subnet.go_to(360)
    assert [subnet.ledger.register(name, "cold", 0) for name in ("first", "second")] == [2, 3]
    assert subnet.paid_at(720) == [0, 1, 0, 0]
    assert subnet.ledger.register("third", "cold", 0) == 2


def test_a_swap_keeps_the_uid_its_registration_block_and_its_pay():
    subnet = Subnet(5, 0, commit_reveal=False)
    subnet.go_to(100)
    subnet.set_weights(0, {1: 1})
    with pytest.raises(Refused, match="AlreadyRegistered"):
        subnet.ledger.swap("1", "0")
    assert subnet.ledger.swap("1", "new") == 1
    assert subnet.paid_at(360) == [0, 1]
    assert subnet.column("hotkeys") == ["0", "new"]
    assert subnet.column("block_at_registration") == [1, 1]


def test_settings_outlast_a_restart_and_a_longer_lag_takes_back_no_block(tmp_path):
    subnet = Subnet(path=tmp_path / "chain", tempo=500)
    with closing(subnet.ledger):
        subnet.go_to(50)
    with closing(Subnet(path=tmp_path / "chain", finality_lag=9).ledger) as ledger:
        assert (ledger.settings.tempo, ledger.final) == (500, 48)


def test_a_chain_of_release_1_goes_on_as_it_was_and_now_pays(tmp_path):
    subnet = Subnet(path=unpack("release_1/thin", tmp_path) / "devnet" / "chain.sqlite")
    with closing(ledger := subnet.ledger):
        assert ledger.final == ledger.head > 1000 and not ledger.settings.commit_reveal
        shares = storage.shares_from(*ledger.storage([storage.weights_item(1, 0)]))
        assert shares and subnet.paid_at(1440) == [shares.get(uid, 0) for uid in range(3)]
