"""What a launch says of its rounds."""

import json
from contextlib import closing

import pytest

from node.launching import progress
from node.protocol.head import Head
from node.store.database import Database
from node.store.folder import Folder
from tests.support import decide, make_run, probed


@pytest.mark.parametrize("decided_meanwhile", [0, 2])
def test_the_time_left_comes_from_whole_rounds_only(tmp_path, monkeypatch, decided_meanwhile):
    head, folder, now, said = Head(make_run(rounds=20)), Folder(tmp_path), 0.0, []
    monkeypatch.setattr(progress, "monotonic", lambda: now)

    def add_round():
        nonlocal head
        head = decide(head, [probed(1)])
        with closing(Database(folder.database)) as database:
            database.add_decided(head.record)

    def after(seconds, event):
        nonlocal now
        now += seconds
        if event == "applied":
            add_round()
        with folder.log.open("a") as log:
            log.write(json.dumps({"time": "", "event": event, "page": ""}) + "\n")
        launch.update()
        return said[-1]

    Database(folder.database).close()
    launch = progress.Progress(head.run, folder, said.append)
    after(5, "started")
    assert after(60, "applied").endswith("about 19 min left")

    launch = progress.Progress(head.run, folder, said.append)
    for _ in range(decided_meanwhile):
        add_round()
    assert "left" not in after(5, "started")
    assert "left" not in after(1, "applied")
    assert after(60, "applied").endswith(f"about {17 - decided_meanwhile} min left")
