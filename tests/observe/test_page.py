"""The page of a run, in headless Chromium."""

import asyncio
from dataclasses import replace
from functools import cache
from ipaddress import IPv4Address

import pytest

from node.observe import events, http
from node.observe.board import Board
from node.observe.report import report_of, terms_for_a_newcomer
from node.observe.site import Site
from node.protocol.head import Head
from node.protocol.outlook import outlook_of
from tests.observe import made_up
from tests.observe.browsing import DESKTOP, PHONE, chromium
from tests.observe.made_up import HOSTILE
from tests.support import arrival, decide, key, make_run, probed

LOOPBACK = IPv4Address("127.0.0.1")
ROUNDS = 90


@pytest.fixture(scope="module")
def shared_browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    shared_browser.driver.get("about:blank")
    shared_browser.complaints()
    return shared_browser


@cache
def crowded_heads():
    return list(made_up.repeated(list(made_up.crowded(256, 5)), ROUNDS))


def crowded_board():
    board = Board("miner", key(3).hotkey, lambda: True, lambda: False)
    board(events.Started("miner", 3, key(3).hotkey, "0" * 64, "none", HOSTILE, 100, ""))
    for head in crowded_heads():
        board(events.Recorded(head))
        board(events.Applied(head.round, "", "applied", 1, "", 10**6 * head.round, 0))
    board(events.Opened(1900, outlook_of(head, head.round + 1)))
    board(events.EmissionRead({key(3).hotkey: 0.001}, 12.0))
    board(events.Trouble("delivering", f"UID 3 says: {HOSTILE}"))
    return board


def written(chronicle, folder, **watch):
    """The address of the page as static files."""
    site = Site(chronicle, lambda: {"watch": {"looked": 1, "notes": [], "static": True} | watch})
    (folder / "data").mkdir()
    for name in site.names():
        (folder / name).write_bytes(site.maker(name)())
    return (folder / "index.html").as_uri()


def square(uid, place):
    return f'[data-uid="{uid}"] i:{place}'


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
async def test_a_nodes_page_shows_256_uids_and_a_peers_text_stays_text(browser, screen):
    board = crowded_board()

    def look(address):
        browser.open(address, screen)
        assert browser.run("return document.documentElement.scrollWidth") == screen[0]
        rows = "[...document.querySelectorAll('section, .row')].slice(0, 30)"
        assert browser.run(f"return {rows}.filter(e => e.scrollWidth > e.clientWidth + 9)") == []
        columns = browser.count(".head b")
        assert browser.count(".uid") == 256 and browser.count(square(0, "is(i)")) == columns
        assert 10 < columns < ROUNDS and browser.count("canvas") == 4
        last = [browser.find(square(uid, "last-child")) for uid in range(4)]
        assert len({each.value_of_css_property("background") for each in last}) == 4

        browser.run("arguments[0].scrollIntoView()", browser.find('[data-uid="255"]'))
        browser.until(lambda: browser.count(square(255, "is(i)")) == columns)

        record = board.record
        for figure in (f"{ROUNDS} of 200", f"{record.loss / 1e6:.4f}"):
            assert figure in browser.text("#figures")
        for name, loss in record.source_losses.items():
            assert f"{name}{loss / 1e6:.4f}" in "".join(browser.text("#loss").split())
        assert browser.text("#miners .me td:last-child") == "7.2"
        assert "7,680 tokens to be judged" in browser.text("#own-verdicts")
        assert "tokens credited" in browser.text("#own-verdicts")

        assert HOSTILE in browser.text("#troubles") and browser.driver.title == "muster: demo"
        amendment = browser.text("#amendments")
        assert "rounds: 100 -> 200" in amendment and HOSTILE.replace('"', '\\"') in amendment

        browser.click("#earlier")
        browser.until_text("#legend", f"Round {max(columns, ROUNDS - columns)}:")
        browser.type("#filter", "2")
        browser.until(lambda: browser.count(".uid") == 1)
        browser.click(square(2, "first-child"))
        browser.until_text("#verdict", "FAIL")
        assert f"round {max(1, ROUNDS - 2 * columns + 1)}" in browser.text("#detail-title")
        top, height = browser.run(
            "return [arguments[0].getBoundingClientRect().top, innerHeight]",
            browser.find("#verdict"),
        )
        assert 0 < top < height - 50
        assert not browser.count("img, body script") and browser.complaints() == []
        loaded = browser.run("return performance.getEntriesByType('resource')")
        assert all(entry["name"].startswith(address) for entry in loaded)

    async with http.serving(board, LOOPBACK, 0) as address:
        await asyncio.to_thread(look, address)


async def test_the_page_follows_its_node_from_before_the_first_round_until_it_is_gone(browser):
    board, head = Board("miner", key(1).hotkey, lambda: True, lambda: False), Head(make_run())
    board(events.Started("miner", 1, key(1).hotkey, head.run.id, "none", HOSTILE, 100, ""))
    async with http.serving(board, LOOPBACK, 0) as address:
        await asyncio.to_thread(browser.open, address)
        assert browser.text("#empty") and browser.text("#title") == HOSTILE
        assert browser.driver.title == f"muster: {HOSTILE}" and not browser.count("img")
        board(events.Recorded(decide(head, [probed(1)])))
        await asyncio.to_thread(browser.until_text, "#own-verdicts", "SUCCESS")
        assert not browser.text("#empty") and browser.complaints() == []
    browser.until_text("#badges", "the node does not answer")


def test_a_verdict_gives_its_outcome_and_pay_first_and_folds_its_figures_away(browser, tmp_path):
    heads = [Head(make_run())]
    for _ in range(4):
        updates = [probed(1), probed(2), probed(3), probed(4, gain=-1.0)]
        heads.append(decide(heads[-1], [*updates, arrival(5)]))
    browser.open(written(made_up.chronicle_of(heads), tmp_path, notes=[HOSTILE]))
    assert browser.text("#notes") == HOSTILE and "with the next record" in browser.text("#verdict")

    browser.click(square(1, "last-child"))
    browser.until_text("#verdict", "SUCCESS\n7,680 tokens to be judged")
    assert "come with the next record" in browser.text("#verdict")
    browser.click("#previous")
    browser.until_text("#verdict", "Reviewed in the record of round 4")
    assert browser.text("#verdict").startswith("SUCCESS\n7,680 tokens credited")
    assert "standard deviations" not in browser.text("#verdict")
    browser.click("#verdict summary")
    assert "standard deviations beyond chance" in browser.text("#verdict")

    browser.click(square(4, "first-child.refuted"))
    browser.until_text("#verdict", "Its probe showed that it raises the loss.")
    assert browser.text("#verdict").startswith("SUCCESS\nNo credit")
    browser.type("#filter", "silent")
    browser.until(lambda: browser.count(".uid") == 1)
    assert browser.count('[data-uid="5"]') and browser.complaints() == []


def test_the_axes_and_the_estimate_follow_the_readers_choice(browser, tmp_path):
    chronicle = made_up.chronicle_of(made_up.crowded(16, 6))
    chronicle.note_chain({key(3).hotkey: 0.01, key(7).hotkey: 0.02}, 12.0)
    browser.open(written(chronicle, tmp_path, speed=2.5))
    last = report_of(chronicle)["rounds"][-1]
    for axis, end in (
        ("round", 6),
        ("seconds", last["seconds"] / 3600),
        ("tokens", last["tokens"]),
    ):
        browser.click(f"#axes [value={axis}]")
        assert browser.run("return charts.get('#loss').plot.scales.x.max") == pytest.approx(end)

    terms = terms_for_a_newcomer(chronicle, chronicle.head)
    assert browser.find("#gpu-speed").get_property("value") == "2.5"
    for speed in (0.1, 2.5, 7, 10**6):
        browser.type("#gpu-speed", str(speed))
        wanted = replace(terms, emission_per_day=216).estimate(speed)
        _, share, per_day = browser.text("#estimate").split("\n")[1::2]
        assert share == f"{wanted['share']:.1%}"
        assert float(per_day) == pytest.approx(wanted["emission_per_day"], rel=0.005)
