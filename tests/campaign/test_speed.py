"""`run --speed`, under the made-up clock of `sluggish`."""

import json
import re
import subprocess
import sys
import threading
from dataclasses import replace
from importlib.util import find_spec
from math import prod
from pathlib import Path

import pytest
import torch

from corpus.case import TensorRecipe, Values
from corpus.encoding import checked, decode_entry, encode_entry
from corpus.entry import Entry, EntryError
from corpus.large import make_large
from corpus.pytorch.case import Input, Node, Program, Ref, TorchCase
from corpus.store import read_checked, write_entry
from fuser import DataType, Options
from fuzz.campaign.groups import grouped
from fuzz.campaign.known import finding_in
from fuzz.campaign.ledger import Settings
from fuzz.languages import case_at, language_of, op_names, repro_of, with_failure
from fuzz.languages.large import MAX_ELEMENTS, row_class
from fuzz.targets import Prepared, load_target
from fuzz.targets.xla.printing import functions_of, standalone
from fuzz.workers import COMMON_FOLDER, pool, race, sharing
from fuzz.workers.runner import run_case
from oracles import timing
from oracles.failures import wrong_result
from oracles.failures.failure import slow
from tests.campaign.helpers import FAULTY, chain, wait_until
from tests.campaign.sluggish import Sluggish

SLUGGISH = "tests.campaign.sluggish"
SPEED = ["run", "--target", SLUGGISH, "--device", "cpu", "--workers", 2, "--seed", 1, "--json"]
SPEED += ["--max-elements", 2**15, "--max-ops", 4, "--dtypes", "float"]


def timed(*ops, size=4096):
    return replace(chain(*ops, size=size), timed=True)


def torch_case(*ops, requires_grad=False, size=4096):
    """Each op takes the latest result."""
    nodes, last = [], Ref(0)
    for op in ops:
        nodes.append(Node(op, (last,), results=None if op.endswith("_") else Ref(last.id + 1)))
        last = nodes[-1].results or last
    recipe = TensorRecipe(dtype=DataType.Float, shape=(size, 2), strides=(2, 1), values=Values(kind="normal"))
    return TorchCase(Program((Input(Ref(0), requires_grad),), tuple(nodes), (last,)), ((recipe,),), timed=True)


def sizes(case):
    return [prod(each.shape) for each in case.calls[0] if isinstance(each, TensorRecipe)]


@pytest.mark.parametrize("language", ["fusion", "torch"])
def test_cases_are_large_varied_and_left_to_the_compilers_defaults(language):
    limits = Settings(seed=0, speed=True).limits_of(language)
    limits = replace(limits, varied=[({"dynamic": True}, 1.0)]) if language == "torch" else limits
    cases = [case_at(0, index, limits, language=language) for index in range(60)]
    largest = [max(sizes(case), default=0) for case in cases]
    assert max(largest) <= MAX_ELEMENTS["cuda"] and sum(size >= 2**20 for size in largest) >= 54
    assert {row_class(case.calls[0]) for case in cases} == {"short rows", "medium rows", "long rows"}
    for case in cases:
        assert case.timed and len(case.calls) == 1
        forced = {each for each in features_of(case) if each.startswith(("option:", "setting:", "input:symbolic"))}
        assert forced <= {"option:atomic_sums=True"}
        assert checked(decode_entry(encode_entry(Entry(case)))).case == case


def features_of(case):
    return language_of(case).features(case)


@pytest.mark.parametrize("kind", ["integers", "uniform", "arange"])
def test_inputs_keep_their_layout_and_their_range(kind):
    values = Values(kind=kind, low=2, high=5, seed=3)
    recipe = TensorRecipe(dtype=DataType.Half, shape=(50, 3), strides=(1, 60), offset=1, values=values)
    tensor = make_large(recipe, "cpu")
    assert (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) == (torch.half, (50, 3), (1, 60), 1)
    assert 2 <= tensor.min() < 3 and 4 < tensor.max() <= 5 and torch.equal(tensor, make_large(recipe, "cpu"))


@pytest.mark.parametrize("language", ["fusion", "torch"])
def test_a_cliff_is_found_minimized_stored_and_replayed(language, fusefuzz, out, tmp_path, monkeypatch):
    monkeypatch.setenv("CLIFFS", "cumsum")
    campaign = [*SPEED, "--language", language, "--ops", "neg,abs,add,cumsum"]
    done = fusefuzz(*campaign, "--speed", "--cases", 25, "--out", out, "--junit", tmp_path / "junit.xml")
    findings = done.json["findings"]
    assert done.status == 1 and not done.json["faults"] and len(done.json["groups"]) == 1
    assert len(findings) <= 3 < sum(each["hits"] for each in findings)
    for finding in findings:
        assert re.fullmatch(r"slow: behind eager \((scan|cumsum); \w+ rows\)", finding["signature"])
        assert re.fullmatch(r".* us against eager's .* us: 10.0 times. A copy .* MB\) takes .* us", finding["message"])
        case = read_checked(Path(finding["entry"])).case
        assert finding["kind"] == "slow" and op_names(case) == ["cumsum"] and sum(sizes(case)) >= 1000
    assert "slow: behind eager" in (tmp_path / "junit.xml").read_text()
    assert fusefuzz("report", out).status == 0 and "10.0 times" in (out / "report.html").read_text()
    assert len(fusefuzz("merge", out, "--out", tmp_path / "merged", "--json").json["groups"]) == 1

    replayed = fusefuzz("replay", out, "--device", "cpu", "--json")
    assert replayed.status == 0 and {row["outcome"] for row in replayed.json} == {"slow"}
    again = fusefuzz(*campaign, "--speed", "--cases", 12, "--out", tmp_path / "again", "--known", out)
    assert again.status == 0 and again.json["known"]
    resumed = fusefuzz("run", "--out", out, "--device", "cpu", "--workers", 2, "--cases", 30, "--json").json
    assert sum(each["hits"] for each in resumed["findings"]) > sum(each["hits"] for each in findings)

    monkeypatch.delenv("CLIFFS")
    assert fusefuzz("replay", out, "--device", "cpu", "--update").status == 0
    monkeypatch.setenv("CLIFFS", "cumsum")
    assert fusefuzz("replay", out, "--device", "cpu").status == 1  # the passing entries still judge time


@pytest.mark.parametrize("make", [timed, torch_case])
def test_minimizing_stops_well_above_eagers_floor(make, fusefuzz, tmp_path, monkeypatch):
    monkeypatch.setenv("CLIFFS", "abs")
    write_entry(Entry(make("neg", "abs", "sin", size=2**16), SLUGGISH), tmp_path / "big.json")
    done = fusefuzz("minimize", tmp_path / "big.json", "--out", tmp_path / "small.json", "--device", "cpu")
    case = read_checked(tmp_path / "small.json").case
    assert done.status == 0 and op_names(case) == ["abs"] and 2000 <= sum(sizes(case)) <= 4096


def test_minimizing_leaves_a_timed_case_its_atomic_sums(fusefuzz, tmp_path, monkeypatch):
    monkeypatch.setenv("CLIFFS", "abs")
    case = replace(timed("neg", "abs"), options=Options(atomic_sums=True))
    write_entry(Entry(case, SLUGGISH), tmp_path / "big.json")
    fusefuzz("minimize", tmp_path / "big.json", "--out", tmp_path / "small.json", "--device", "cpu")
    small = read_checked(tmp_path / "small.json").case
    assert op_names(small) == ["abs"] and small.options == case.options


def test_what_is_slow_only_beside_others_or_is_too_quick_is_no_finding(monkeypatch):
    monkeypatch.setenv("NOISY", "neg")
    monkeypatch.setenv("CLIFFS", "abs")
    assert run_case(Sluggish("cpu"), timed("neg")).passed
    assert run_case(Sluggish("cpu"), timed("abs")).failure.kind == "slow"
    assert run_case(Sluggish("cpu"), timed("abs", size=999)).skipped.startswith("too quick to judge")


def test_a_target_that_waits_for_the_device_must_be_slow_without_the_hosts_share(monkeypatch):
    monkeypatch.setenv("WAITS", "neg")
    assert "waits for the device" in run_case(Sluggish("cpu"), timed("neg")).skipped
    assert "includes some of the host's" in run_case(Sluggish("cpu"), timed("neg", size=20_000)).failure.message


def test_the_types_of_outputs_are_still_checked(monkeypatch):
    monkeypatch.setenv("WRONG", "neg")
    assert run_case(Sluggish("cpu"), timed("neg")).failure.symptom == "wrong-result: dtype"


def test_each_call_gets_inputs_that_no_earlier_one_has_written():
    seen = []

    class Watching(Sluggish):
        def prepare(self, case, calls):
            run = super().prepare(case, calls).run

            def watched(inputs):
                seen.append(inputs[0].clone())
                return run(inputs)

            return Prepared(watched, timed=lambda inputs: self.bound(watched, inputs))

    case = torch_case("exp_", "t_")
    assert run_case(Watching("cpu"), case).passed
    assert len(seen) > 1 and all(torch.equal(each, make_large(case.calls[0][0], "cpu")) for each in seen)


def test_eager_does_the_work_that_the_target_must():
    x = torch.ones(3, requires_grad=True)
    assert timing.with_backward(lambda x: [x * 5])(x)[1].tolist() == [5, 5, 5]
    made = torch.ones(3)
    view, expanded, plain = timing.with_views_copied(lambda x: [x[1:], x.sum().expand(9), made])(x)
    assert view.storage_offset() == 0 and expanded.stride() == (1,) and plain is made
    assert timing.moved_bytes([x, x, 2.0], [x[1:], made], written=[x]) == 3 * 12
    assert timing.moved_bytes([x], timing.with_backward(lambda x: [x.sgn()])(x), written=[]) == 2 * 12


def test_a_case_on_which_eager_stalls_is_skipped(monkeypatch):
    monkeypatch.setenv("EAGER_STALLS", "1")
    monkeypatch.setattr(pool, "_EAGER_SECONDS", 1)
    with pool.Pool(SLUGGISH, "cpu", 1) as workers:
        assert workers.run([timed("neg")])[0].skipped == "torch eager takes over 1 seconds"


@pytest.mark.parametrize("target", ["fuser", FAULTY])
def test_the_emulator_is_refused(target, fusefuzz, out):
    done = fusefuzz("run", "--speed", "--target", target, "--device", "cpu", "--cases", 1, "--out", out)
    assert done.status == 2 and "emulator" in done.err
    assert "emulator" in run_case(load_target(target, "cpu"), timed("neg")).skipped


def test_bad_input_is_named(fusefuzz, out):
    done = fusefuzz(*SPEED, "--speed", "--out", out, "--corpus", out.parent)
    assert done.status == 2 and "mutates no entries" in done.err
    done = fusefuzz(*SPEED, "--speed", "--out", out, "--language", "torch", "--config", "threads=2")
    assert done.status == 2 and "leave out threads" in done.err
    for case in (timed("neg"), torch_case("neg")):
        with pytest.raises(EntryError, match="expected one, since the case is timed"):
            checked(Entry(replace(case, calls=case.calls * 2)))


def test_only_a_timed_entry_needs_the_later_format():
    plain, later = (json.loads(encode_entry(Entry(case))) for case in (chain("neg"), timed("neg")))
    assert (plain["version"], "timed" in plain, later["version"], later["timed"]) == (1, False, 2, True)


def test_a_slow_finding_is_never_grouped_with_a_wrong_one():
    entry = Entry(timed("neg"), cures={"no gaps": True})
    failures = wrong_result("values", ""), slow("", 2), slow("", 2)
    wrong, first, second = (finding_in(with_failure(entry, each), "") for each in failures)
    for finding in (wrong, first, second):
        finding.outlines[0].ops[0] = "pad"
    assert [len(group.findings) for group in grouped([wrong, first, second])] == [1, 2]


def test_work_waits_for_all_who_want_the_device_alone_and_they_for_work_begun(tmp_path, monkeypatch):
    monkeypatch.setenv(COMMON_FOLDER, str(tmp_path))
    order = []

    def start(turn):
        def take():
            with turn("cpu"):
                order.append(turn.__name__)

        (thread := threading.Thread(target=take)).start()
        return thread

    with sharing.shared("cpu"):
        start(sharing.shared).join()
        flock, waiting = sharing.fcntl.flock, []
        monkeypatch.setattr(sharing.fcntl, "flock", lambda file, how: (waiting.append(file.name), flock(file, how)))
        threads = [start(sharing.alone), start(sharing.alone)]
        wait_until(lambda: len(waiting) == 4)  # each has said that it wants the device, and asks for it
        threads.append(start(sharing.shared))
        wait_until(lambda: len(waiting) == 5)
        order.append("begun")
    for thread in threads:
        thread.join()
    assert order == ["shared", "begun", "alone", "alone", "shared"]


class FakeCuda:
    """A device on which every call takes 40 us. With `waits`, it has caught up by the time that a call returns."""

    def __init__(self, monkeypatch, waits):
        self.log, self.waits, zeros = [], waits, torch.zeros
        monkeypatch.setattr(torch, "zeros", lambda *_, **__: zeros(1))
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: self)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.log.append("sleep"))

    def record(self):
        self.log.append("record")

    def query(self):
        return self.waits

    def synchronize(self):
        self.log.append("wait")

    def elapsed_time(self, _):
        return 0.04


@pytest.mark.parametrize("waits", [False, True])
def test_on_a_gpu_only_the_call_lies_between_the_events(waits, monkeypatch):
    cuda = FakeCuda(monkeypatch, waits)

    def ready():
        cuda.log.append("inputs")
        return lambda: cuda.log.append("call")

    assert timing.time_calls(ready, "cuda", 3) == ([40.0] * 3, waits)
    assert cuda.log == ["inputs", "sleep", "record", "call", "record", "wait"] * 3


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("fuser", timed("neg")),
        ("compile:eager", timed("neg")),
        ("compile:eager", torch_case("exp", "sin", requires_grad=True)),
    ],
)
def test_a_repro_times_both_and_fails_when_slow(target, case, capsys):
    script = repro_of(Entry(case, target, environment={"device": "cpu"}))
    threads = torch.get_num_threads()
    for own, fails in ((1.0, False), (2.0, True)):
        ticks = iter([0, 1, 0, own])  # one call each, as it takes longer than the timing may
        faked = script.replace("import time\n", "")
        names = {"time": type("time", (), {"perf_counter": ticks.__next__})}
        if fails:
            with pytest.raises(AssertionError, match="slow: 2,000,000 us against eager's 1,000,000 us"):
                exec(faked, names)
        else:
            exec(faked, names)
            assert capsys.readouterr().out.endswith("1.0 times\npassed\n")
    torch.set_num_threads(threads)


@pytest.mark.parametrize("case", [timed("neg"), torch_case("exp", "sin", requires_grad=True)])
def test_a_backend_of_torch_compile_is_timed(case, monkeypatch):
    target, times = load_target("compile:aot_eager", "cpu"), iter([2000, 9000, 2000, 9000, 500])
    monkeypatch.setattr(target, "time_calls", lambda ready, _: (ready()() is not None and [next(times)], False))
    failure = run_case(target, case).failure
    assert failure.symptom == "slow: behind eager" and "9,000 us against eager's 2,000 us" in failure.message


@pytest.mark.skipif(find_spec("jax") is None, reason="needs jax")
def test_xla_is_timed_without_converting_its_arrays():
    source, [name] = functions_of(timed("neg"))
    calls = f"call = {name}(torch.ones(4096))\nfor [y] in (call(), call()): print(isinstance(y, jax.Array), y[0])"
    done = subprocess.run([sys.executable, "-c", f"{standalone(source)}\n{calls}"], capture_output=True, text=True)
    assert done.stdout == "True -1.0\n" * 2, done.stderr


@pytest.mark.gpu
def test_the_gpus_clock_tells_a_call_that_waits():
    x = torch.ones(2**20, device="cuda")
    times, waits = timing.time_calls(lambda: x.neg, "cuda", 15)
    assert min(times) > 0 and not waits
    assert timing.time_calls(lambda: lambda: x.sum().item(), "cuda", 15)[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "make"), [("fuser", timed), ("fuser-backend", torch_case)])
def test_a_case_is_confirmed_on_a_gpu(target, make, monkeypatch):
    monkeypatch.setattr(race, "_SUSPECT_RATIO", 0)
    monkeypatch.setattr(race, "is_slow", lambda *_, **__: True)  # whatever the clock says
    monkeypatch.setitem(timing.EAGER_FLOOR, "cuda", 1e-3)
    outcome = run_case(load_target(target, "cuda"), make("exp", "sin", size=2**22))
    assert outcome.failure and outcome.failure.kind == "slow", outcome
