"""Signals that come before any case runs: while the command starts, or while its target loads."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from corpus.entry import Entry
from corpus.store import write_entry
from fuzz.errors import UnavailableError
from fuzz.interrupts import Interrupts
from fuzz.workers import guardian, pool
from fuzz.workers.pool import Job, Pool
from tests.campaign.helpers import FAULTY, ROOT, chain, is_gone, wait_until

# It ignores signals, has a child in another session, and sleeps in C with the GIL held.
HANG = """
import ctypes, signal, subprocess
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
open("hanging", "w").close()
ctypes.PyDLL(None).sleep(600)
"""
HANG_THE_SECOND_TIME = f"""
import os
from {FAULTY} import DataType, FusionDefinition
if os.path.exists("loaded"):
    exec({HANG!r})
open("loaded", "w").close()
"""
# Stands in for torch. Like its C++ code and its optional imports, it lets no exception through.
SLOW_TORCH = """
import time
while True:
    try:
        open("hanging", "w").close()
        time.sleep(600)
    except BaseException:
        pass
"""
RUN = "-m fuzz run --device cpu --workers 1 --seed 1 --cases 2 --no-minimize --out night --target"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stuck.py").write_text(HANG)
    write_entry(Entry(chain("neg"), "stuck"), Path("entry.json"))


@contextmanager
def hanging(*arguments):
    """Python with these arguments, once it hangs. After the block it must end, and leave nothing behind."""
    with tempfile.TemporaryDirectory() as scratch, open("stderr", "w") as stderr:  # a short path, for Ray's sockets
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), str(ROOT)]), "TMPDIR": scratch},
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            process_group=0,
            preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)],
        )
        family = []
        try:
            wait_until(lambda: process.poll() is not None or Path("hanging").exists())
            assert process.poll() is None, said()
            family = psutil.Process(process.pid).children(recursive=True)
            yield process
            process.wait(60)
            wait_until(lambda: all(is_gone(member.pid) for member in family))
            assert "Traceback" not in said() and not list(Path(scratch).glob("fusefuzz-*"))
        finally:
            process.kill()
            guardian.kill_all(family)


def said():
    return Path("stderr").read_text()


@pytest.mark.parametrize(
    ("line", "send", "number"),
    [
        (f"{RUN} stuck", os.kill, signal.SIGTERM),
        ("-m fuzz replay entry.json --device cpu", os.killpg, signal.SIGHUP),
        ("-m fuzz minimize entry.json --device cpu --out small.json", os.killpg, signal.SIGINT),
    ],
    ids=["run", "replay", "minimize"],
)
def test_the_first_signal_stops_a_command_whose_target_hangs_at_import(line, send, number):
    with hanging(*line.split()) as process:
        send(process.pid, number)
    assert process.returncode == 128 + number and not Path("night").exists()
    assert "stopped while waiting for" in said() and "target 'stuck' to load" in said()


def test_the_pytest_plugin_says_what_it_waits_for_and_stops():
    with hanging("-m", "pytest", "-p", "fuzz.pytest_plugin", "--fusefuzz-device", "cpu", "entry.json") as process:
        wait_until(lambda: "waiting for target 'stuck' to load (" in said())
        process.send_signal(signal.SIGINT)
    assert process.returncode == pytest.ExitCode.INTERRUPTED


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")
def test_a_campaign_on_ray_says_what_it_waits_for_and_stops():
    Path("stuck.py").write_text(f"import os\nos.chdir({os.getcwd()!r}){HANG}")
    with hanging(*RUN.split(), "stuck", "--ray", "local") as process:
        wait_until(lambda: "load target 'stuck' (" in said())
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM and "SIGTERM received" not in said()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_compiler_that_hangs_in_the_warm_up_goes_with_the_command(number, monkeypatch):
    Path("compiler").write_text(f"#!{sys.executable}{HANG}")
    Path("compiler").chmod(0o755)
    monkeypatch.setenv("CXX", os.path.abspath("compiler"))
    with hanging(*RUN.split(), "inductor") as process:
        process.send_signal(number)
    assert process.returncode in (128 + number, -signal.SIGKILL)


def test_a_campaign_whose_next_worker_hangs_stops_with_its_summary(plant):
    plant("*:abort")
    Path("stuck.py").write_text(HANG_THE_SECOND_TIME)
    with hanging(*RUN.split(), "stuck", "--json") as process:
        process.send_signal(signal.SIGHUP)
    assert "Interrupted. To resume" in said() and Path("night/campaign.json").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "fuzz", "run"],
        ["-m", "fuzz", "--help"],
        ["-c", "from fuzz.cli import main; main()", "show", "entry.json"],
        ["-m", "fuser", "script.py", "-m", "more"],
    ],
    ids=["run", "help", "entry point", "fuser"],
)
def test_ctrl_c_while_torch_loads(arguments):
    Path("torch.py").write_text(SLOW_TORCH)
    with hanging(*arguments) as process:
        os.killpg(process.pid, signal.SIGINT)
    assert (process.returncode, said()) == (128 + signal.SIGINT, "")


def test_a_script_on_the_fuser_gets_its_own_ctrl_c():
    Path("script.py").write_text(
        "import time\ntry:\n    open('hanging', 'w').close()\n    time.sleep(600)\n"
        "finally:\n    open('tidy', 'w').close()\n"
    )
    with hanging("-m", "fuser", "script.py") as process:
        process.send_signal(signal.SIGINT)
    assert process.returncode == 128 + signal.SIGINT and Path("tidy").exists()


def test_under_nohup_a_hangup_is_no_request():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Interrupts() as interrupts:
            signal.raise_signal(signal.SIGHUP)
            assert not interrupts.requested
            signal.raise_signal(signal.SIGTERM)
            assert interrupts.requested
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_pool_says_that_it_waits_for_a_later_worker(monkeypatch):
    Path("stuck.py").write_text(HANG_THE_SECOND_TIME)
    heard = []
    with Pool("stuck", "cpu", 1, say=heard.append) as waiting:
        monkeypatch.setattr(waiting, "_quiet_seconds", 0)
        waiting.run([chain("neg")])
        waiting.submit(Job(chain("neg"), fresh=True))
        wait_until(lambda: waiting.poll(0.1) or any("for target 'stuck' to load in a new worker" in x for x in heard))
    assert "in a new worker" in heard[-1]


def test_a_pool_gives_up_on_a_server_that_is_stuck_and_the_next_gets_another(monkeypatch):
    monkeypatch.setattr(pool.forkserver, "_server", None)
    with monkeypatch.context() as patch:
        Path("slow").mkdir()
        Path("slow/torch.py").write_text(SLOW_TORCH)
        patch.syspath_prepend("slow")
        patch.setattr(pool, "_OWN_WORK_SECONDS", 0.5)
        with (
            pytest.raises(UnavailableError, match="gave up waiting for torch and target 'fuser'"),
            Pool("fuser", "cpu"),
        ):
            pass
    with Pool(FAULTY, "cpu", 1) as working:
        assert working.run([chain("neg")])[0].passed
    pool.forkserver.start().close()
