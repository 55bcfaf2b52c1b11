"""The status page, in headless Chromium."""

import asyncio
import os
import random
from ipaddress import IPv4Address

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from node.daemon.status import describe
from node.observe import events, http
from node.observe.board import Board
from node.protocol.head import Head
from node.protocol.messages import Presence
from node.protocol.outlook import Change, Outlook, outlook_of
from node.protocol.reasons import Reason, Status
from tests.support import arrival, decide, key, make_run, probed, require_program, settled

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


def crowded_board():
    board, head = Board("miner", key(7).hotkey, lambda: True, lambda: False), Head(make_run())
    board(events.Started("miner", 7, key(7).hotkey, head.run.id, "none", HOSTILE, 100, ""))
    draws = random.Random(0)

    def finding(uid):
        kind = draws.randrange(4) if draws.random() < 0.1 else uid % 4
        failed = arrival(uid, manifest="0" * 64, obstacle=Reason.UNDELIVERED)
        return [arrival(uid), arrival(uid, presence=Presence.PAUSED), failed, probed(uid)][kind]

    for number in range(1, 19):
        head = decide(head, list(map(finding, range(256))), loss=10**6 + 10**7 // number)
        board(events.Recorded(head.record.body))
        board(events.Applied(number, "", "applied", 1, "", 10**6 * number, 2 * 10**6 * number))
    sources = {"round": 19, "source_losses": {"books": 2_500_000}, "tokens": 1_234_567}
    board(events.Recorded(head.record.body.model_copy(update=sources)))
    amended = Change(1, 30, ("rounds: 100 -> 200", f"data.column: {HOSTILE}"))
    board(events.Opened(1900, Outlook(200, 181, 18_100, 3e-4, False, (amended,))))
    board(events.Trouble("delivering", f"UID 3 says: {HOSTILE}"))
    return board


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium", "chromium")
    flags = (
        "headless disable-gpu no-first-run disable-background-networking disable-component-update"
    )
    for flag in (*flags.split(), f"user-data-dir={tmp_path}", "window-size=1480,1500"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(require_program("chromedriver", "chromium-driver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


async def test_256_uids_are_legible_and_a_peers_text_stays_text(browser):
    board = crowded_board()

    def find(selector):
        return browser.find_elements("css selector", selector)

    def text(selector):
        return find(selector)[0].text

    def look(address):
        browser.get(address)
        WebDriverWait(browser, 60).until(lambda _: find("#troubles td"))
        assert (len(find(".uid")), len(find(".uid i[title]"))) == (256, 256 * 16)
        colours = {
            find(f".uid i.{s}")[0].value_of_css_property("background") for s in board.statuses()
        }
        assert len(colours) == 4 and find("#loss polyline") and len(find("#traffic rect")) == 32
        cells = "[...document.querySelectorAll('html, .row > *')]"
        clipped = f"return {cells}.filter(e => e.scrollWidth > e.clientWidth)"
        assert browser.execute_script(clipped) == []

        assert HOSTILE in find("#troubles")[0].text and browser.title == f"muster: {HOSTILE}"
        assert f"from round 30 rounds: 100 -> 200\ndata.column: {HOSTILE}" in text("#amendments")
        assert "books 2.5000" in text("#sources")
        for figure in ("Tokens so far\n1.23M", "Learning rate\n3.00e-4", "Time left\n181 rounds"):
            assert figure in text("#figures")
        assert not find("img, body script") and browser.get_log("browser") == []
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert all(entry["name"].startswith(address) for entry in loaded)

        find("#filter")[0].send_keys("undelivered")
        assert len(find(".uid")) == board.statuses()["FAIL"]
        webdriver.ActionChains(browser).move_to_element(find(".uid i:last-child")[0]).perform()
        assert "round 19: FAIL (undelivered). A manifest was committed" in find("#detail")[0].text

    async with http.serving(board, IPv4Address("127.0.0.1"), 0) as address:
        await asyncio.to_thread(look, address)
    WebDriverWait(browser, 60).until(lambda _: "does not answer" in find("#badges")[0].text)


def test_the_closing_record_pays_the_last_round_and_is_no_round_of_its_own():
    board, head = (
        Board("miner", key(1).hotkey, lambda: True, lambda: False),
        Head(make_run(rounds=1)),
    )
    head = decide(head, [probed(1), probed(2)])
    board(events.Recorded(head.record.body, head.is_closing))
    board(events.Judged(1, Status.SUCCESS, Reason.GRACE, 0, 0.0, "No credit yet."))
    board(events.Opened(200, outlook_of(head, 2)))
    board(events.Entered(2, events.Phase.WAITING))
    shown = "\n".join(describe(board.status() | {"page": ""}))
    assert "1 of 1, waiting" in shown and "the last round is being judged" in shown
    assert "paused" not in shown

    head = settled(head)
    board(events.Recorded(head.record.body, head.is_closing))
    board(events.Judged(2, Status.NON_PARTICIPATING, Reason.RUN_RESTS, 7, 0.5, "Paid.", True))
    board(events.Opened(300, outlook_of(head, 3)))
    board(events.Entered(3, events.Phase.SYNCING))
    status, past = board.status(), board.history()
    assert (status["round"], status["decided_round"], status["closing"]) == (1, 1, False)
    verdict = status["last_verdict"]
    assert (verdict["round"], verdict["status"], verdict["credit"]) == (1, "SUCCESS", 7)
    assert board.verdicts == {Status.SUCCESS: 1} and status["peers"]["statuses"]["SUCCESS"] == 2
    assert past["rounds"] == [1] and [row["weight"] for row in past["uids"]] == [0.5, 0.5]


def test_the_time_left_goes_by_the_recent_pace_of_blocks(monkeypatch):
    board = Board("miner", key(7).hotkey, lambda: True, lambda: False)

    def opened(second, block, resting=False):
        monkeypatch.setattr("node.observe.board.time.monotonic", lambda: second)
        board(events.Opened(block, Outlook(9, 5, 500, 1e-3, resting, ())))
        return board.status()["seconds_left"]

    assert [opened(0, 0), opened(7, 100), opened(207, 200)] == [None, None, 1000]
    assert opened(257, 200) == 950
    assert opened(407, 300, resting=True) is None and board.status()["run_paused"]
