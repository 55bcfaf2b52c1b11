"""The files in configs/ and docker/, and the locked versions."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch.distributed.run import get_args_parser

from node.doctor import machine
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


def test_the_torchrun_unit_and_the_slurm_job_are_valid_and_use_torchruns_own_flags():
    analyze = require_program("systemd-analyze", "systemd")
    unit, job = (
        ROOT / "configs/systemd/muster-torchrun.service",
        ROOT / "configs/slurm/miner.sbatch",
    )
    assert output(analyze, "verify", "--recursive-errors=no", unit) == ""
    output(analyze, "security", "--offline=true", "--threshold=40", unit)
    output("bash", "-n", job)
    for text in (unit.read_text(), job.read_text()):
        words = re.search(r"(?s) torchrun (--.*\.toml|--.*CONFIG.)", text)[1].replace("\\\n", "")
        found = get_args_parser().parse_args(re.sub(r"\S*\$\S*", "1", words).split())
        assert (found.training_script, found.no_python) == ("muster", True) and found.max_restarts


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


@pytest.mark.parametrize("role", ["miner", "validator"])
def test_the_gpus_driver_is_loaded_outside_a_units_device_policy(role):
    """systemd applies that policy to every command of a unit, even one with the `+` prefix."""
    analyze, units = require_program("systemd-analyze", "systemd"), ROOT / "configs/systemd"
    assert output(analyze, "verify", "--recursive-errors=no", units / "muster-gpu.service") == ""

    def settings(name):
        found = re.findall(r"(?m)^(\w+)=(.*)", (units / f"muster-{name}.service").read_text())
        return dict(found)

    node, loader = settings(role), settings("gpu")
    assert all("muster-gpu.service" in node[key].split() for key in ("Wants", "After"))
    assert "ExecStartPre" not in node and "nvidia-uvm" in loader["ExecStart"]
    assert loader["Type"] == "oneshot" and not any(key.startswith("Device") for key in loader)


def test_the_devnets_image_is_built_once_and_never_pulled():
    compose = require_program("docker-compose", "docker-compose")
    described = output(compose, "-f", ROOT / "docker/compose.devnet.yaml", "config")
    services = yaml.safe_load(described)["services"].values()
    ours = [service for service in services if service["image"] == "muster"]
    assert len(ours) == 5 and sum("build" in service for service in ours) == 1
    assert all(service["pull_policy"] == "never" for service in ours)


def test_installing_works_after_a_try_without_the_venv_package(tmp_path):
    """Debian's Python then makes the environment, and fails when it comes to pip."""
    (tmp_path / "scripts").mkdir()
    install = shutil.copy(ROOT / "scripts/install", tmp_path / "scripts")
    (tmp_path / "requirements.lock").write_text("a-package-that-is-not-there\n")
    (tmp_path / "pyproject.toml").touch()
    (lacking := tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$2" != venv ] || {{ {sys.executable} "$@" --without-pip; exit 1; }}\n'
    )
    lacking.chmod(0o755)

    def try_with(python):
        environment = os.environ | {"PYTHON": str(python), "PIP_NO_INDEX": "1"}
        return subprocess.run([install], env=environment, capture_output=True, text=True).stderr

    assert "install python3-venv" in try_with(lacking)
    assert "No matching distribution found for a-package" in try_with(sys.executable)


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    shutil.copytree(ROOT / "node", tmp_path / "node", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    files = {p.relative_to(tmp_path).as_posix() for p in tmp_path.glob("node/**/*") if p.is_file()}
    options = "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path
    output(sys.executable, "-m", "pip", "wheel", *options, tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files - set(wheel.namelist()) == set()
