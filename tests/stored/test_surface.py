"""Every name that release 2 offered its users is still there. Later releases may add to them."""

import json

from tests.stored import surface
from tests.stored.reopening import FIXTURES
from tests.support import free_port

RELEASE_2 = json.loads((FIXTURES / "release_2/surface.json").read_text())


def lost(part, today):
    return [name for name in RELEASE_2[part] if name not in today]


def test_no_command_flag_key_or_event_is_lost():
    assert lost("declared", surface.declared()) == []


def test_no_json_field_of_a_command_is_lost(tmp_path):
    assert lost("command_output", surface.command_output(tmp_path)) == []


def test_no_route_metric_topic_or_logged_field_of_a_daemon_is_lost(tmp_path, mosquitto):
    with mosquitto(port := free_port()):
        assert lost("daemon_output", surface.daemon_output(tmp_path / "run", port)) == []


def test_no_field_of_the_demos_summary_is_lost(tmp_path):
    assert lost("demo_output", surface.demo_output(tmp_path)) == []
