"""Campaigns on a real Ray, whose nodes are all on loopback."""

import importlib.util
import ipaddress
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from corpus.store import find_entries
from fuzz.workers.cluster.connection import on_loopback
from tests.campaign.helpers import FAULTY, ROOT, is_gone, nothing_is_left, wait_until

needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")
SMALL = ["--device", "cpu", "--seed", "1", "--max-ops", "4", "--max-elements", "64", "--ops", "neg,pad,sum"]


@contextmanager
def manager(folder, *arguments):
    """A campaign in `folder`, against a copy of the made-up target that loads only if Ray has carried it."""
    text = (ROOT / "tests/campaign/faulty.py").read_text()
    was_sent = "assert 'py_modules' in __file__ and 'py_modules' in fuser.__file__"
    (folder / "mine.py").write_text(f"{text}\n{was_sent}\n")
    command = [sys.executable, "-m", "fuzz", "run", "--target", "mine", "--out", "out", "--json", *SMALL, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def cluster(plant, call_log, monkeypatch):
    plant("*:slow,pad:wrong")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with tempfile.TemporaryDirectory() as scratch, on_loopback():  # a short path, since it will hold sockets
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = scratch  # `on_loopback` restores the environment
        cluster = Cluster(shutdown_at_exit=False)
        try:
            for _ in range(2):
                cluster.add_node(include_dashboard=False, resources={"TPU": 0})
            yield cluster
        finally:
            cluster.shutdown()


@needs_ray
def test_a_campaign_survives_the_loss_of_a_node(cluster, call_log, tmp_path, fusefuzz):
    [doomed] = cluster.worker_nodes
    raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)

    def calls_on_the_doomed_node():
        there = {str(child.pid) for child in raylet.children(recursive=True)}
        return sum(pid in there for pid, _, _ in call_log())

    with manager(tmp_path, "--ray", cluster.address, "--cases", "40") as process:
        wait_until(lambda: process.poll() is not None or calls_on_the_doomed_node() > 5)
        cluster.remove_node(doomed, allow_graceful=False)
        stdout, stderr = process.communicate(timeout=120)
    assert "with 2 workers" in stderr and "lost node" in stderr
    result = json.loads(stdout)
    assert (result["cases"], result["skipped"], result["unconfirmed"]) == (40, {}, [])
    wait_until(lambda: nothing_is_left(call_log()))

    local = fusefuzz("run", "--target", FAULTY, "--cases", 40, "--out", tmp_path / "b", "--json", *SMALL)
    assert outline(result) == outline(local.json) and outline(result)[0][:2] == ("wrong-result: shape (pad)", 1)
    assert result["features"] == local.json["features"]


def outline(result):
    return [(each["signature"], each["ops"], each["hits"], each["first_case"]) for each in result["findings"]]


@needs_ray
def test_a_local_ray_stays_on_loopback_and_goes_with_its_campaign(plant, call_log, tmp_path):
    plant("*:slow,pad:internal")
    with manager(tmp_path, "--ray", "local", "--workers", "1") as process:
        wait_until(lambda: process.poll() is not None or find_entries(tmp_path / "out" / "entries"))
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        pids, commands = {member.pid for member in family}, []
        connections = [each for each in psutil.net_connections() if each.pid in pids]
        hosts = {end.ip for each in connections for end in (each.laddr, each.raddr) if end}
        for member in family:
            with suppress(psutil.NoSuchProcess):
                commands += member.cmdline()
        process.terminate()
        stdout, _ = process.communicate(timeout=120)
    assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    names = {Path(word).name for word in commands}
    assert "raylet" in names and "dashboard.py" not in names  # the API server, which calls metadata services
    assert json.loads(stdout)["interrupted"] and len(json.loads(stdout)["findings"]) == 1
    wait_until(lambda: nothing_is_left(call_log()) and all(is_gone(member.pid) for member in family))


@needs_ray
def test_an_address_with_no_cluster_is_refused_at_once(fusefuzz, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        finished = fusefuzz("run", "--ray", f"127.0.0.1:{deaf.getsockname()[1]}", "--out", tmp_path / "out")
    assert finished.status == 2 and "no cluster answers" in finished.err


def test_without_ray_it_says_what_to_install(fusefuzz, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    finished = fusefuzz("run", "--ray", "local", "--out", tmp_path / "out")
    assert finished.status == 2 and ".[ray]" in finished.err and not (tmp_path / "out").exists()
