"""What the page and `muster watch --json` make of a run's records."""

import json

import pytest

from node.observe import chronicle as chronicles
from node.observe.report import report_of, terms_for_a_newcomer
from node.observe.site import Site
from node.protocol.head import Head
from node.protocol.record import Outcome
from node.results.ledger import Ledger
from tests.observe import made_up
from tests.observe.made_up import chronicle_of
from tests.support import ROUND_TOKENS, decide, key, make_run, probed, settled


def played(rounds, miners=(1, 2), **spec):
    heads = [Head(make_run(**spec))]
    for _ in range(rounds):
        heads.append(decide(heads[-1], list(map(probed, miners))))
    return heads


def column(chronicle, name):
    return [each[name] for each in report_of(chronicle)["rounds"]]


def test_the_miners_totals_are_the_ledgers():
    heads = list(made_up.crowded(24, 6))
    heads.append(decide(heads[-1], [probed(3), probed(7)], outcome=Outcome.ROLLED_BACK))
    heads.append(decide(heads[-1], [probed(3), probed(7).model_copy(update={"uid": 9})]))
    ledger, report = Ledger(heads[0].run), report_of(chronicle_of(heads))
    for head in heads:
        ledger.add(head.record)
    lines = ledger.as_json()["hotkeys"]
    assert [{name: row[name] for name in lines[0]} for row in report["miners"]] == lines
    assert report["tokens"] == heads[-1].tokens > 0 and lines[0]["credit"] > 0
    assert [each["round_tokens"] > 0 for each in report["rounds"]] == [True] * 6 + [False, True]


def test_a_round_gets_its_credit_from_the_next_record_and_the_closing_one_is_no_round():
    heads = played(2, scoring={"test_work": False})
    chronicle = chronicle_of(heads)
    assert column(chronicle, "credit") == [2 * ROUND_TOKENS, None]

    heads = [Head(make_run(rounds=1))]
    chronicle = chronicle_of([*heads, last := decide(heads[0], [probed(1), probed(2)])])
    assert report_of(chronicle)["closing"] and column(chronicle, "credit") == [None]
    chronicle.add(settled(last))
    report = report_of(chronicle)
    assert (report["round"], report["final"]) == (1, True)
    assert column(chronicle, "credit") == [2 * ROUND_TOKENS]


def test_a_history_that_begins_late_says_so_and_keeps_the_runs_tokens_and_time():
    heads = played(5)
    whole, late = report_of(chronicle_of(heads)), report_of(chronicle_of(heads[3:]))
    assert whole["complete"] and not late["complete"]
    for name in ("round", "tokens", "seconds", "tokens_per_second", "learning_rate"):
        assert [r[name] for r in late["rounds"]] == [r[name] for r in whole["rounds"][2:]], name


def test_time_goes_by_the_chains_blocks_or_else_by_a_nodes_clock():
    chronicle = chronicle_of(heads := played(3))
    blocks = heads[0].run.spec.schedule.round_blocks
    assert report_of(chronicle)["timing"] == "assumed"
    assert column(chronicle, "seconds") == [12 * blocks * number for number in (1, 2, 3)]
    chronicle.note_times({1: 1000.0, 2: 1010.0, 3: 1040.0})
    assert column(chronicle, "seconds") == [20, 30, 60]
    assert column(chronicle, "tokens_per_second")[1] == 2 * ROUND_TOKENS / 10
    chronicle.note_chain({}, 0.5)
    assert report_of(chronicle)["timing"] == "chain"
    assert column(chronicle, "seconds")[-1] == 1.5 * blocks


def test_a_newcomer_shares_the_miners_emission_up_to_the_rounds_room():
    chronicle = chronicle_of(heads := played(4, miners=(1, 2, 3)))
    assert terms_for_a_newcomer(chronicle, heads[-1]).estimate(1)["emission_per_day"] is None
    chronicle.note_chain({key(name).hotkey: 0.1 for name in (1, 2, 3, "v")}, 12.0)
    assert [row["emission_per_day"] for row in report_of(chronicle)["miners"]] == [720] * 3
    terms = terms_for_a_newcomer(chronicle, heads[-1])
    fast, slow = terms.estimate(10**6), terms.estimate(ROUND_TOKENS / 3 / terms.round_seconds)
    assert (fast["round_tokens"], fast["share"], fast["emission_per_day"]) == (7680, 0.25, 540)
    assert slow["share"] == pytest.approx(0.1, abs=1e-3)
    assert terms.estimate(0.01)["share"] == 0


def test_old_rounds_keep_their_reasons_and_pay_but_not_their_records(monkeypatch):
    monkeypatch.setattr(chronicles, "KEPT_ENTRIES", 12)
    chronicle = chronicle_of(played(6, scoring={"test_work": False}))
    site = Site(chronicle, dict)
    assert [name for name in site.names() if "verdicts-" in name] == [
        f"data/verdicts-{number}.js" for number in (4, 5, 6)
    ]
    assert json.loads(chronicle.chapters[0].cells)[0] == [1, 0, "accepted", 7680, 7680, "passed"]
    for name in ("data/verdicts-1.js", "data/grid-9.js", "../site.py", "data/grid-x.js"):
        assert site.maker(name) is None
