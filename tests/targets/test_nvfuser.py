"""nvFuser's declared limits, against a stand-in that computes the reference."""

import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch

import fuser
from corpus.case import ScalarRecipe
from corpus.entry import Entry
from corpus.export import as_script
from corpus.spelling import spelled_for
from corpus.store import read_entry, shipped_corpus
from fuser import DataType
from fuser.ir import Output, verify
from fuzz.grammar import Limits, case_at
from fuzz.targets import load_target
from fuzz.targets.nvfuser_limits import may_copy
from fuzz.workers.runner import run_case
from oracles.reference import evaluate
from tests.targets.helpers import case_of


@pytest.fixture
def module(monkeypatch):
    class FusionDefinition(fuser.FusionDefinition):
        def execute(self, inputs):
            return evaluate(self.program, inputs)

    module = ModuleType("nvfuser_direct")
    module.FusionDefinition, module.DataType = FusionDefinition, DataType
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.fixture
def target(module):
    return load_target("nvfuser", "cpu")


@pytest.mark.parametrize(
    ("capability", "lacking"),
    [((7, 5), "BFloat16 Float8_e4m3fn Float8_e5m2"), ((8, 0), "Float8_e4m3fn Float8_e5m2"), ((8, 9), "")],
)
def test_an_older_gpu_gets_only_the_dtypes_that_it_has(module, monkeypatch, capability, lacking):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    kept = load_target("nvfuser", "cuda").narrow(Limits()).dtypes
    assert {dtype.name for dtype in Limits().dtypes if dtype not in kept} == set(lacking.split())


def overlay(first, second):
    return lambda ops, x: ops.cat([ops.pad(x, first), ops.pad(x, second)], dim=1, manual_padding=True)


@pytest.mark.parametrize(
    ("reason", "refused", "taken"),
    [
        (
            "a strided slice",
            case_of(lambda ops, x: ops.slice(x, [0, 0], [4, 1], [2, 1])),
            case_of(lambda ops, x: ops.slice(x, [0, 0], [4, 1], [1, 1])),
        ),
        ("a pad value", case_of(lambda ops, x: ops.pad(x, [1, 1], 2)), case_of(lambda ops, x: ops.pad(x, [1, 1], 2.0))),
        (
            "a reduction in 16 bits",
            case_of(lambda ops, x: ops.sum(x, [0]), DataType.Half),
            case_of(lambda ops, x: ops.sum(x, [0], dtype=DataType.Float), DataType.Half),
        ),
        (
            "max with a dtype",
            case_of(lambda ops, x: ops.max(x, [0], dtype=DataType.Float)),
            case_of(lambda ops, x: ops.max(x, [0])),
        ),
        (
            "an axis declared -1",
            case_of(lambda ops, x: ops.broadcast_in_dim(x, [2, 4, 3], [-2, -1])),
            case_of(lambda ops, x: ops.broadcast_in_dim(x, [2, 4, 1], [-2, -1])),
        ),
        (
            "an axis declared -1",
            case_of(lambda ops, x: ops.squeeze(x, [1])),
            case_of(lambda ops, x: ops.squeeze(ops.reshape(x, [1, 4]), [0])),
        ),
        (
            "an iota's start",
            case_of(lambda ops, x: ops.iota(3, 1, dtype=DataType.Float)),
            case_of(lambda ops, x: ops.iota(3, 1)),
        ),
        (
            "neg of bools",
            case_of(lambda ops, x: ops.neg(x), DataType.Bool),
            case_of(lambda ops, x: ops.neg(x), DataType.Int),
        ),
        (
            "gcd of bools",
            case_of(lambda ops, x: ops.gcd(x, True), DataType.Int),
            case_of(lambda ops, x: ops.gcd(x, 2), DataType.Int),
        ),
        (
            "nextafter of",
            case_of(lambda ops, x: ops.nextafter(x, x), DataType.Int32),
            case_of(lambda ops, x: ops.nextafter(x, x)),
        ),
        (
            "lerp of bools",
            case_of(lambda ops, x: ops.lerp(x, x, 0.5), DataType.Bool),
            case_of(lambda ops, x: ops.lerp(x, x, 0.5)),
        ),
        (
            "an embedding's max_norm",
            case_of(lambda ops, x: ops.embedding_fwd(ops.iota(2), x, None, 1.0)),
            case_of(lambda ops, x: ops.embedding_fwd(ops.iota(2), x)),
        ),
        (
            "a linear whose weight",
            case_of(lambda ops, x: ops.linear(x, ops.sum(x, [0]))),
            case_of(lambda ops, x: ops.linear(x, x)),
        ),
        (
            "rand_like with a seed",
            case_of(lambda ops, x: ops.rand_like(x, rng_seed=1, rng_offset=0)),
            case_of(lambda ops, x: ops.rand_like(x)),
        ),
        (
            "var_mean of complex",
            case_of(lambda ops, x: ops.var_mean(x, [0])[0], DataType.ComplexFloat),
            case_of(lambda ops, x: ops.sum(x, [0]), DataType.ComplexFloat),
        ),
        (
            "topk of 8-bit",
            case_of(lambda ops, x: ops.topk(x, 1, 0)[0], DataType.Float8_e5m2),
            case_of(lambda ops, x: ops.topk(x, 1, 0)[0], DataType.Half),
        ),
        (
            "a scatter whose source",
            case_of(lambda ops, x: ops.scatter(x, ops.iota(3), x, 0), shape=(4,)),
            case_of(lambda ops, x: ops.scatter(x, ops.iota(4), x, 0), shape=(4,)),
        ),
        (
            "topk of bools",
            case_of(lambda ops, x: ops.topk(x, 1, 0)[0], DataType.Bool),
            case_of(lambda ops, x: ops.topk(x, 1, 0)[0], DataType.Int),
        ),
        (
            "an embedding of a 0-d",
            case_of(lambda ops, x: ops.embedding_fwd(ops.sum(ops.iota(2)), x)),
            case_of(lambda ops, x: ops.embedding_fwd(ops.iota(2), x)),
        ),
        (
            "complex of a scalar",
            case_of(lambda ops, x: ops.complex(x, 1.0), DataType.Double),
            case_of(lambda ops, x: ops.complex(x, x), DataType.Double),
        ),
        ("manual_padding", case_of(overlay([0, 1], [0, 1])), case_of(overlay([0, 1], [1, 0]))),
        (
            "an output of CPU",
            case_of(lambda ops, x: ops.neg(x), shape=()),
            case_of(lambda ops, x: ops.add(x, ops.iota(2)), shape=()),
        ),
    ],
)
def test_a_documented_limit_is_skipped_and_its_neighbour_is_run(target, reason, refused, taken):
    assert run_case(target, refused).skipped.startswith(f"the target does not support {reason}")
    assert run_case(target, taken).passed


def test_documented_limits_are_not_generated(target):
    def refused(limits):
        return [reason for index in range(60) if (reason := target.unsupported(case_at(1, index, limits)))]

    assert len(refused(Limits())) > 12
    assert refused(target.narrow(Limits())) == []


def test_a_wrong_gcd_is_excused_only_of_the_least_integer(module, target):
    module.FusionDefinition.execute = lambda self, inputs: [each + 1 for each in evaluate(self.program, inputs)]
    for number, excused in ((-(2**63), True), (6, False)):
        case = case_of(lambda ops, x, number=number: ops.gcd(ops.add(ops.sub(x, x), number), x), DataType.Int)
        outcome = run_case(target, case)
        assert (outcome.excused, outcome.failure is None) == (excused, excused)


def test_a_limit_that_nvfuser_states_is_no_finding(module, target):
    def execute(self, inputs):
        raise RuntimeError(message)

    module.FusionDefinition.execute = execute
    message = "Mix of BFloat16 and Float16 in the same graph is not supported."
    assert "does not support" in run_case(target, case_of(lambda ops, x: ops.neg(x))).skipped
    message = "Unsupported loop structure. Two loops are mapped together."
    assert run_case(target, case_of(lambda ops, x: ops.neg(x))).failure is not None


@pytest.mark.parametrize(
    ("build", "spelled"),
    [
        (lambda ops, x: ops.sum(x, keepdim=True), "sum(T0, dims=[0, 1], keepdim=True)"),
        (lambda ops, x: ops.sum(x), "sum(T0)"),
        (lambda ops, x: ops.var(x), "var(T0, dims=[0, 1])"),
        (lambda ops, x: ops.max(ops.sum(x)), "max(T1, dims=[0])"),
        (lambda ops, x: ops.welford(x, [0])[2], "T3 = fd.ops.cast(T4, dtype=DataType.Int)"),
        (lambda ops, x: ops.select(x, 2, 0), "select(T0, fd.define_scalar(2, dtype=DataType.Int), dim=0)"),
    ],
)
def test_calls_are_spelled_as_the_bindings_take_them(target, build, spelled):
    case = case_of(build)
    assert spelled in as_script(Entry(case, target="nvfuser_direct"))
    assert run_case(target, case).passed


def test_a_number_must_be_of_its_scalars_kind(target):
    case = read_entry(shipped_corpus() / "float-scalar-from-large-integer.json").case
    assert "another kind" in run_case(target, case).skipped
    assert run_case(target, replace(case, calls=((case.calls[0][0], ScalarRecipe(2.0)),))).passed


def test_a_value_is_cast_before_it_is_written_to_an_input(target):
    case = case_of(lambda ops, x: ops.add(x, x), DataType.Half)
    written = replace(case.program.outputs[0], alias=case.program.inputs[0].value)
    case = replace(case, program=replace(case.program, outputs=(written,)))
    script = as_script(Entry(case, target="nvfuser_direct"))
    assert "T2 = fd.ops.cast(T1, dtype=DataType.Half)\n    fd.add_output(T2, " in script


def test_a_narrow_constant_is_spelled_rounded():
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([1]), fd.define_scalar(1.3, dtype=DataType.Half)))
    assert spelled_for("nvfuser", fd.program).nodes[0].args[1].value == 1.2998046875


@pytest.mark.parametrize("to_itself", [True, False])
def test_an_input_that_is_written_to_itself_is_a_written_value(to_itself):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([2])
        fd.add_output(x if to_itself else -x, alias_input=x)
        fd.add_output(fd.ops.permute(x, [0]))
    assert may_copy(fd.program, verify(fd.program)) is to_itself


@pytest.mark.parametrize("is_view", [True, False])
def test_only_a_view_of_a_written_value_may_come_back_as_a_copy(module, monkeypatch, is_view):
    execute = module.FusionDefinition.execute
    monkeypatch.setattr(module.FusionDefinition, "execute", lambda *call: [each.clone() for each in execute(*call)])
    case = case_of(lambda ops, x: ops.permute(-x, [1, 0]) if is_view else -x)
    program = case.program
    write = Output(program.nodes[0].results[0], alias=program.inputs[0].value)
    outcome = run_case(
        load_target("nvfuser", "cpu"), replace(case, program=replace(program, outputs=(write, *program.outputs)))
    )
    assert "may copy" in outcome.skipped if is_view else outcome.failure.symptom == "wrong-result: sharing"
