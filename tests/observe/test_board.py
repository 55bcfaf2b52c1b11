from node.daemon.status import describe
from node.observe import events
from node.observe.board import Board
from node.observe.report import report_of
from node.protocol.head import Head
from node.protocol.outlook import Outlook, outlook_of
from node.protocol.reasons import Reason, Status
from tests.support import decide, key, make_run, probed, settled


def test_the_closing_record_pays_the_last_round_and_is_no_round_of_its_own():
    board, head = (
        Board("miner", key(1).hotkey, lambda: True, lambda: False),
        Head(make_run(rounds=1)),
    )
    head = decide(head, [probed(1), probed(2)])
    board(events.Recorded(head))
    board(events.Judged(1, Status.SUCCESS, Reason.GRACE, 0, 0.0, "No credit yet."))
    board(events.Opened(200, outlook_of(head, 2)))
    board(events.Entered(2, events.Phase.WAITING))
    shown = "\n".join(describe(board.status() | {"page": ""}))
    assert "1 of 1, waiting" in shown and "the last round is being judged" in shown
    assert "paused" not in shown

    head = settled(head)
    board(events.Recorded(head))
    board(events.Judged(2, Status.NON_PARTICIPATING, Reason.RUN_RESTS, 7, 0.5, "Paid.", True))
    board(events.Opened(300, outlook_of(head, 3)))
    board(events.Entered(3, events.Phase.SYNCING))
    status, past = board.status(), report_of(board.chronicle)
    assert (status["round"], status["decided_round"], status["closing"]) == (1, 1, False)
    verdict = status["last_verdict"]
    assert (verdict["round"], verdict["status"], verdict["credit"]) == (1, "SUCCESS", 7)
    assert board.verdicts == {Status.SUCCESS: 1} and status["peers"]["statuses"]["SUCCESS"] == 2
    assert [each["round"] for each in past["rounds"]] == [1]
    assert [row["weight"] for row in past["miners"]] == [0.5, 0.5]


def test_the_time_left_goes_by_the_recent_pace_of_blocks(monkeypatch):
    board = Board("miner", key(7).hotkey, lambda: True, lambda: False)

    def opened(second, block, resting=False):
        monkeypatch.setattr("node.observe.board.time.monotonic", lambda: second)
        board(events.Opened(block, Outlook(9, 5, 500, 1e-3, resting, ())))
        return board.status()["seconds_left"]

    assert [opened(0, 0), opened(7, 100), opened(207, 200)] == [None, None, 1000]
    assert opened(257, 200) == 950
    assert opened(407, 300, resting=True) is None and board.status()["run_paused"]
