import sys
import time
from dataclasses import replace
from types import ModuleType
from unittest.mock import Mock

import pytest
import torch

import fuser
from corpus.case import Case
from fuser.ir import OPS, Node, Output, Value
from fuzz.errors import MissingTargetError, UnavailableError
from fuzz.grammar import Limits
from fuzz.targets import load_target
from fuzz.workers import worker
from fuzz.workers.pool import Job, Pool, default_workers
from fuzz.workers.runner import run_case
from oracles.reference import evaluate
from tests.campaign.helpers import FAULTY, chain, nothing_is_left, wait_until


def run_confirmed(pool, case):
    pool.submit(Job(case, confirm=True))
    while not (finished := pool.poll()):
        pass
    return finished[0][1]


@pytest.mark.parametrize(
    ("fault", "kind", "said"),
    [
        ("off_by_one", "wrong-result", "output 0"),
        ("nothing", "wrong-result", "expected a list of tensors"),
        ("internal", "internal-assert", "is tangled"),
        ("segfault", "crash", "last words"),
        ("abort", "crash", "SIGABRT"),
        ("leave", "crash", "exit status 0"),
        ("poison", "device-fault", "illegal memory access"),
    ],
)
def test_a_failure_is_pinned_on_its_own_case(plant, fault, kind, said):
    plant(f"neg:{fault}")
    with Pool(FAULTY, "cpu", 1) as pool:
        before, failed, after = pool.run([chain("abs"), chain("neg"), chain("abs")])
    assert before.passed and after.passed and after.decided == 1
    assert failed.failure.kind == kind and said in failed.failure.text


@pytest.mark.parametrize("fault", ["hang", "segfault"])
def test_a_worker_goes_with_its_children_and_its_temporary_folder(plant, call_log, fault):
    plant(f"neg:helper,neg:{fault}")
    with Pool(FAULTY, "cpu", 1, timeout=2) as pool:
        [outcome] = pool.run([chain("neg")])
        assert outcome.failure.kind == {"hang": "hang", "segfault": "crash"}[fault]
        assert len(call_log()) == 2
        wait_until(lambda: nothing_is_left(call_log()))


@pytest.mark.parametrize("fault", ["exhaust", "killed"])
def test_running_out_of_memory_is_no_finding(plant, fault):
    plant(f"neg:{fault}")
    with Pool(FAULTY, "cpu", 1) as pool:
        outcome, after = pool.run([chain("neg"), chain("abs")])
    assert outcome.failure is None and "out of memory" in outcome.skipped
    assert after.passed


@pytest.mark.parametrize(
    "said",
    [
        "g++: fatal error: Killed signal terminated program cc1plus",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "NVRTC_ERROR_OUT_OF_MEMORY",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_a_library_or_compiler_that_runs_out_of_memory_is_no_finding(direct, said):
    direct.FusionDefinition.execute = Mock(side_effect=RuntimeError(said))
    assert run_case(load_target("nvfuser", "cpu"), chain("neg")).skipped == "out of memory"


def test_a_later_worker_may_fail_to_start_but_not_for_good(tmp_path, monkeypatch):
    (tmp_path / "fickle.py").write_text(
        f"import pathlib\nfrom {FAULTY} import DataType, FusionDefinition\n"
        "for refusal in pathlib.Path().glob('refusal*'):\n"
        "    refusal.unlink()\n"
        "    raise RuntimeError('the device is busy')\n"
    )
    monkeypatch.chdir(tmp_path)

    def run_after(refusals):
        for number in range(refusals):
            (tmp_path / f"refusal{number}").touch()
        pool.submit(Job(chain("neg"), fresh=True))
        while not (finished := pool.poll()):
            pass
        return finished[0][1]

    with Pool("fickle", "cpu", 1) as pool:
        assert run_after(0).passed and run_after(2).passed
        with pytest.raises(UnavailableError, match="the device is busy"):
            run_after(3)


def test_workers_spread_over_the_gpus(monkeypatch):
    chosen = []
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 3,
        "set_device": chosen.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "zeros", Mock())
    assert {worker._select_device("auto", slot) for slot in range(5)} == {"cuda"} and chosen == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("gibibytes", "container", "gpu_gibibytes", "expected"),
    [
        (64, {}, 80, 14),
        (9, {}, 80, 4),
        (64, {}, 7, 3),
        (64, {"cpu.max": [150, 100]}, 80, 2),
        (64, {"memory.max": [2**30]}, 80, 1),
    ],
)
def test_the_default_count_fits_cores_and_memory(monkeypatch, gibibytes, container, gpu_gibibytes, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(available=gibibytes * 2**30))
    monkeypatch.setattr("fuzz.workers.pool._cgroup_numbers", lambda name: container.get(name, []))
    assert default_workers("cuda", gpu_gibibytes * 2**30) == expected


def test_a_crash_counts_only_if_it_recurs(plant, call_log):
    plant("neg:segfault_once,abs:segfault")
    with Pool(FAULTY, "cpu", 1) as pool:
        once, always = run_confirmed(pool, chain("neg")), run_confirmed(pool, chain("abs"))
    assert once.passed and once.unconfirmed.kind == "crash"
    assert always.failure.kind == "crash" and always.unconfirmed is None


def test_a_failure_under_a_targets_shortcuts_counts_only_if_it_recurs_without(plant, tmp_path, monkeypatch):
    (tmp_path / "hasty.py").write_text(
        f"import os, {FAULTY} as faulty\n"
        "from unittest.mock import patch\n"
        "from fuzz.targets import ModuleTarget\n"
        "class Target(ModuleTarget):\n"
        "    def shortcuts(self): return patch.dict(os.environ, FAULTS='*:internal')\n"
        "def make_target(device): return Target(faulty, device)\n"
    )
    monkeypatch.chdir(tmp_path)
    plant("abs:off_by_one")
    with Pool("hasty", "cpu", 1) as pool:
        ours, theirs = run_confirmed(pool, chain("neg")), run_confirmed(pool, chain("abs"))
    assert ours.passed and ours.unconfirmed.kind == "internal-assert"
    assert theirs.failure.kind == "wrong-result"


def test_a_fresh_job_gets_a_worker_of_its_own(call_log):
    with Pool(FAULTY, "cpu", 1) as pool:
        for fresh in (False, False, True, True):
            pool.submit(Job(chain("neg"), fresh=fresh))
        while pool.pending:
            pool.poll()
    first, second, *others = (pid for pid, _, _ in call_log())
    assert first == second and len({first, *others}) == 3


def test_a_bug_in_the_oracle_is_ours(plant):
    plant("neg:break_oracle")
    with Pool(FAULTY, "cpu", 1) as pool:
        [outcome] = pool.run([chain("neg")])
    assert outcome.failure is None and "ZeroDivisionError" in outcome.fault


def test_a_crash_of_eager_is_nobodys_fault(plant):
    plant("neg:crash_eager")
    with Pool(FAULTY, "cpu", 1) as pool:
        assert pool.run([chain("neg")])[0].skipped == "torch eager crashes on it"


def test_the_timeout_leaves_out_start_up_and_the_oracle(tmp_path, monkeypatch):
    (tmp_path / "sluggish.py").write_text(
        f"import time, oracles\nfrom {FAULTY} import DataType, FusionDefinition\n"
        "time.sleep(1.5)\n"
        "expect = oracles.expect\n"
        "oracles.expect = lambda *args, **keywords: time.sleep(1.5) or expect(*args, **keywords)\n"
    )
    monkeypatch.chdir(tmp_path)
    with Pool("sluggish", "cpu", 1, timeout=1) as pool:
        assert pool.run([chain("neg")])[0].passed


def test_a_cancelled_job_frees_its_worker(plant, call_log):
    plant("neg:hang")
    with Pool(FAULTY, "cpu", 1) as pool:
        job = pool.submit(Job(chain("neg")))
        wait_until(lambda: pool.poll(0.01) or call_log())
        pool.cancel([job])
        assert pool.run([chain("abs")])[0].passed


def test_a_late_manager_sees_no_hang():
    with Pool(FAULTY, "cpu", 1, timeout=1) as pool:
        job = pool.submit(Job(chain("neg")))
        finished = pool.poll(0)
        time.sleep(1.2)
        while not finished:
            finished = pool.poll()
    assert finished[0][0] is job and finished[0][1].passed


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("no_such_module", "not installed.*PYTHONPATH"),
        ("json", "without FusionDefinition or DataType"),
        ("broken", "cannot be imported.*no_such_dependency"),
        ("fatal", "SIGABRT.*while loading"),
    ],
)
def test_a_target_that_cannot_load_says_why(target, said, tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import no_such_dependency")
    (tmp_path / "fatal.py").write_text("import os; os.abort()")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnavailableError, match=said), Pool(target, "cpu", 1):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_says_what_to_do():
    with pytest.raises(UnavailableError, match=r"sees no GPU.*use cpu"), Pool("fuser", "cuda", 1):
        pass


def test_the_fuser_heeds_options_and_reports_its_plan(device):
    with Pool("fuser", device, 1) as pool:
        jobs = [pool.submit(Job(replace(chain("neg", size=64), options=fuser.Options(vector=n)))) for n in (1, 4)]
        outcomes = []
        while pool.pending:
            outcomes += [outcome for _, outcome in pool.poll()]
    assert [outcome.passed for outcome in outcomes] == [True, True]
    assert jobs[0].features and jobs[0].features != jobs[1].features


def test_a_case_too_large_for_the_emulator_is_skipped():
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.exp(fd.ops.iota(2**40, dtype=fuser.DataType.Float))))
    assert run_case(load_target("fuser", "cpu"), Case(fd.program, ((),))).skipped == "too large for the emulator"


def test_an_invalid_case_is_not_the_targets_fault():
    outcome = run_case(load_target("fuser", "cpu"), replace(chain("neg"), calls=((),)))
    assert outcome.failure is None and "expected 1" in outcome.invalid


@pytest.fixture
def direct(monkeypatch):
    """A stand-in for nvfuser_direct, whose add_output takes no stride order."""

    class FusionDefinition(fuser.FusionDefinition):
        def add_output(self, output, alias_input=None):
            super().add_output(output, alias_input)

        def execute(self, inputs):
            assert self.program.nodes[-1] == Node("stride_order", (Value(1), (0,)), (Value(2),))
            return evaluate(self.program, inputs)

    module = ModuleType("nvfuser_direct")
    module.FusionDefinition, module.DataType = FusionDefinition, fuser.DataType
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_nvfuser_direct_gets_output_layouts_as_an_op(direct):
    case = chain("neg")
    case = replace(case, program=replace(case.program, outputs=(Output(Value(1), stride_order=(0,)),)))
    assert run_case(load_target("nvfuser", "cpu"), case).passed


def test_the_real_nvfuser_needs_a_gpu(direct):
    direct._C_DIRECT = object()
    with pytest.raises(MissingTargetError, match="only on a CUDA device"):
        load_target("nvfuser", "cpu")


def test_a_module_is_asked_only_for_what_it_offers(direct):
    class Ops:
        add = neg = None

    direct.FusionDefinition = type("FusionDefinition", (), {"ops": Ops()})
    direct.DataType = type("DataType", (), {"Float": 0})
    target = load_target("nvfuser_direct", "cpu")
    limits = target.narrow(Limits(ops=frozenset(OPS) - {"add"}))
    assert (set(limits.ops), set(limits.dtypes), limits.options) == ({"neg"}, {fuser.DataType.Float}, False)
    assert run_case(target, chain("abs")).skipped == "the target has no abs"


@pytest.mark.parametrize(("fault", "kind"), [("neg:poison", "device-fault"), ("neg:off_by_one", "crash")])
def test_a_destructor_that_aborts_is_the_targets_and_hides_no_device_fault(plant, tmp_path, monkeypatch, fault, kind):
    (tmp_path / "fragile.py").write_text(
        f"import os, {FAULTY} as faulty\n"
        "from fuzz.targets import ModuleTarget, Prepared\n"
        "class Fragile:\n"
        "    def __del__(self): os.abort()\n"
        "class Target(ModuleTarget):\n"
        "    def prepare(self, case, calls):\n"
        "        run = super().prepare(case, calls).run\n"
        "        return Prepared(run, excuse=lambda failure, fragile=Fragile(): None)\n"
        "def make_target(device): return Target(faulty, device)\n"
    )
    monkeypatch.chdir(tmp_path)
    plant(fault)
    with Pool("fragile", "cpu", 1) as pool:
        assert pool.run([chain("neg")])[0].failure.kind == kind
