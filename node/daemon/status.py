"""Asking a running daemon how it is, and putting the answer in words."""

import json
import time
from http.client import HTTPConnection, HTTPException
from typing import Any

from node.protocol.errors import Unavailable, printable
from node.store.folder import Folder

TIMEOUT = 3
RECENT_SECONDS = 3600
SHOWN_AMENDMENTS = 5


def ask_daemon(folder: Folder) -> dict[str, Any]:
    absent = Unavailable(f"no node is running in {folder.path}")
    try:
        address, pid = folder.http.read_text().strip(), int(folder.pid.read_text())
        connection = HTTPConnection(address.removeprefix("http://"), timeout=TIMEOUT)
        connection.request("GET", "/status")
        status = json.load(connection.getresponse())
    except TimeoutError:
        raise Unavailable(f"the node in {folder.path} does not answer") from None
    except PermissionError as error:
        raise Unavailable(f"cannot read {error.filename}: run this as the node's user") from None
    except (OSError, ValueError, HTTPException):
        raise absent from None
    if not isinstance(status, dict) or status.get("pid") != pid:  # Another node has the port.
        raise absent
    return status | {"page": address}


def describe(status: dict[str, Any]) -> list[str]:
    def shown(key: str, form: str = "") -> str:
        return "not known yet" if status[key] is None else format(status[key], form)

    peers, verdict = status["peers"], status["last_verdict"]
    counts = ", ".join(f"{count} {name}" for name, count in peers["statuses"].items())
    flags = {
        "in sync" if status["in_sync"] else "NOT in sync": True,
        "STALLED": not status["healthy"],
        "paused": status["paused"],
        "the owner has paused the run": status["run_paused"],
        "training is over, and the last round is being judged": status["closing"],
        "its port is closed": status["reachable"] is False,
    }
    # Rounds in which a run waited have a number, but do not count towards its length.
    # A migrated run began with some of its length used up, which makes this negative.
    extra = status["decided_round"] - status["progress"]
    number, length = status["round"], status["rounds"] + extra if status["rounds"] else "?"
    waited = f" ({extra} added for rounds that learned nothing)" if extra > 0 else ""
    rows = [
        ("Node", f"{status['role']} {status['hotkey']}, UID {shown('uid')}"),
        ("Run", shown("run_name")),
        ("Round", f"{number} of {length}{waited}, {status['phase']}"),
        ("Sync", ", ".join(flag for flag, holds in flags.items() if holds)),
        ("Loss", shown("loss", ".4f")),
        ("Tokens/s", shown("tokens_per_second", ",.0f")),
        ("Verdict", verdict["explanation"] if verdict else "none yet"),
        ("Peers", f"{peers['alive']} of {peers['registered']} UIDs alive: {counts}"),
        ("Page", status["page"]),
    ]
    if status["device"]:
        rows.insert(2, ("Device", "{device} ({hardware}), {precision}".format_map(status)))
    if void := status["last_void"]:
        rows.append(("Void", f"round {void['round']}, as {void['meaning']}. {void['remedy']}"))
    for each in status["amendments"][-SHOWN_AMENDMENTS:]:
        told = f"number {each['number']}, from round {each['holds_from']}"
        rows.append(("Amended", f"{told}: {'; '.join(each['lines'])}"))
    for task, trouble in status["troubles"].items():
        if (age := time.time() - trouble["time"]) < RECENT_SECONDS:
            rows.append(("Trouble", f"{age:.0f} s ago, {task}: {trouble['error']}"))
            if "remedy" in trouble:
                rows.append(("To do", trouble["remedy"]))
    return [f"{name:<9}{printable(text, 1000)}" for name, text in rows]
