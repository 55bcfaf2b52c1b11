"""The files in configs/ and docker/, and the locked versions."""

import re
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from node.tools.doctor import machine
from tests.support import require_program

ROOT = Path(__file__).parents[1]


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("role", ["miner", "validator"])
def test_a_unit_is_valid_and_hardened(role):
    analyze = require_program("systemd-analyze", "systemd")
    unit = ROOT / f"configs/systemd/muster-{role}.service"
    assert output(analyze, "verify", "--recursive-errors=no", unit) == ""
    output(analyze, "security", "--offline=true", "--threshold=40", unit)
    lines = unit.read_text().splitlines()
    assert {"Type=notify", "RestartPreventExitStatus=78"} <= set(lines)
    assert f"ExecStart=/usr/bin/env muster {role} --config /etc/muster/{role}.toml" in lines


def test_each_alert_fires_for_its_fault_and_no_other():
    promtool = require_program("promtool", "prometheus")
    output(promtool, "check", "config", ROOT / "configs/prometheus/prometheus.yml")
    output(promtool, "test", "rules", tests := ROOT / "tests/alerts.yml")
    alerts = re.findall(r"alert: (\w+)", (ROOT / "configs/prometheus/alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', tests.read_text()))


@pytest.mark.parametrize("name", ["compose.yaml", "compose.devnet.yaml"])
def test_a_compose_file_is_valid(name):
    compose = require_program("docker-compose", "docker-compose")
    assert "docker/Dockerfile" in output(compose, "-f", ROOT / "docker" / name, "config")


def test_every_dependency_is_locked_and_installed_at_that_version():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    locked = {canonicalize_name(r.name): r for r in map(Requirement, lines[1:])}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, seen = list(map(Requirement, project["dependencies"])), set()
    for each in wanted:
        name = canonicalize_name(each.name)
        if name in seen or name.startswith(("nvidia-", "cuda-", "triton")):  # torch pins these.
            continue
        seen.add(name)
        assert str(locked[name].specifier).startswith("==")
        assert metadata.version(name) in locked[name].specifier & each.specifier
        needed = map(Requirement, metadata.requires(name) or ())
        wanted += [r for r in needed if not r.marker or r.marker.evaluate({"extra": ""})]
    assert len(seen) > len(project["dependencies"])


def test_the_doctor_names_a_package_of_the_wrong_version(monkeypatch):
    assert machine.versions().result == "pass"
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "1.0" if name == "torch" else real(name))
    assert (found := machine.versions()).result == "fail" and "torch is 1.0" in found.detail
