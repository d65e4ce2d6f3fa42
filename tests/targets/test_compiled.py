"""Targets that go through torch.compile. Most tests bring a backend of their own, as Inductor starts slowly."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import oracles
from corpus.export import helpers
from corpus.export.comparing import agrees
from corpus.export.compiled import model_source
from corpus.recipes import make_inputs
from fuser import DataType
from fuzz.errors import MissingTargetError
from fuzz.grammar import Limits, case_at
from fuzz.targets import load_target
from fuzz.targets.compiled import CompiledTarget
from fuzz.workers.pool import Job, Pool
from fuzz.workers.runner import run_case
from tests.targets.helpers import case_of

HALF, FLOAT, INT = DataType.Half, DataType.Float, DataType.Int
NEGATION = case_of(lambda ops, x: ops.neg(x), shape=(4, 3))


def target_that(change=lambda output: output, graphs=None):
    def backend(graph, example_inputs):
        if graphs is not None:
            graphs.append(graph)
        return lambda *inputs: [change(output) for output in graph(*inputs)]

    return CompiledTarget(backend, "cpu")


def test_a_right_backend_passes_and_a_wrong_one_fails():
    assert run_case(target_that(), NEGATION).passed
    assert run_case(target_that(lambda output: output + 1), NEGATION).failure.symptom == "wrong-result: values"


def test_a_miss_within_pytorchs_tolerances_is_neither_a_pass_nor_a_finding():
    assert "within PyTorch's tolerances" in run_case(target_that(lambda output: output + 1e-6), NEGATION).skipped


@pytest.mark.parametrize(("error_left", "excused"), [(0, True), (1, False)])
def test_a_miss_is_excused_only_if_it_goes_with_the_backends_approximations(error_left, excused):
    settings = {"error": 1}
    target = target_that(lambda output: output + settings["error"])
    target.without_approximations = lambda: mock.patch.dict(settings, error=error_left)
    outcome = run_case(target, NEGATION)
    assert "approximate arithmetic" in outcome.skipped if excused else outcome.failure


def test_running_in_eager_mode_is_no_pass():
    with torch.compiler.set_stance("force_eager"):
        assert run_case(target_that(), NEGATION).skipped == "torch.compile fell back to eager"
    assert run_case(target_that(), case_of(lambda ops, x: x)).skipped == "nothing was left to compile"


def test_a_recompile_limit_is_no_pass():
    [recipe] = NEGATION.calls[0]
    case = replace(NEGATION, calls=((recipe,), (replace(recipe, shape=(1, 3)),)))
    assert run_case(target_that(), case).passed
    with torch._dynamo.config.patch(recompile_limit=1):
        assert "recompiles" in run_case(target_that(), case).skipped


def test_a_graph_break_is_no_pass(monkeypatch):
    monkeypatch.setattr(helpers, "safe_divisor", torch.compiler.disable(helpers.safe_divisor))
    assert "one graph" in run_case(target_that(), case_of(lambda ops, x: ops.mod(x, x), INT)).skipped


def test_what_eager_refuses_is_no_finding(monkeypatch):
    monkeypatch.setattr(helpers, "safe_divisor", lambda divisor: divisor * 0)
    assert run_case(target_that(), case_of(lambda ops, x: ops.mod(x, x), INT)).skipped == "torch eager refuses it too"


@pytest.mark.parametrize("declared", [(4, 3), (-1, 3), (4, -1), (-1, -1)])
def test_the_axes_declared_dynamic_are_the_symbolic_ones(declared):
    graphs = []
    assert run_case(target_that(graphs=graphs), case_of(lambda ops, x: ops.neg(x), FLOAT, (4, 3), declared)).passed
    [example] = [node.meta["example_value"] for node in graphs[0].graph.nodes if node.op == "call_function"]
    assert tuple(-1 if isinstance(size, torch.SymInt) else size for size in example.shape) == declared


@pytest.mark.parametrize(
    ("dtype", "build", "spelled"),
    [
        (HALF, lambda ops, x: ops.cast(ops.mul(x, x), HALF), "t1 = t0 * t0\n    t2 = t1\n"),
        (HALF, lambda ops, x: ops.mul(x, x), "t0.float() * t0.float()"),
        (HALF, lambda ops, x: ops.lt(x, 0.5), "t0 < 0.5"),
        (HALF, lambda ops, x: ops.lt(x, 0.1), "t0.float() < 0.1"),
        (INT, lambda ops, x: ops.sin(x), "torch.sin(t0)"),
        (INT, lambda ops, x: ops.add(x, ops.cast(x, FLOAT)), "t0 + t1"),
        (INT, lambda ops, x: ops.mul(x, 0.5), "t0.double() * 0.5"),
        (INT, lambda ops, x: ops.reshape(x, [ops.div(ops.size(x, 0), 2), 2]), "s1 // 2"),
    ],
)
def test_casts_are_left_to_torch_where_it_makes_the_same(dtype, build, spelled):
    assert spelled in model_source(case_of(build, dtype))


def test_the_source_means_what_the_program_does():
    limits = target_that().narrow(Limits(max_ops=20, max_elements=512))
    for index in range(80):
        case, names = case_at(3, index, limits), {**vars(helpers), "device": "cpu"}
        exec(model_source(case), names)
        inputs = make_inputs(case.calls[0], "cpu", case.program)
        expectation = oracles.expect(case.program, inputs, skips_rounding=True)
        verdict = expectation.judge(names["model"](*inputs), inputs)
        assert verdict.ok, f"{verdict}\n{model_source(case)}"


def test_a_nan_in_the_reference_hides_nothing():
    expected = torch.tensor([torch.nan, 1.0, torch.inf])
    assert agrees(expected.clone(), expected, expected.double())
    for wrong in ([torch.nan, 2.0, torch.inf], [0.0, 1.0, torch.inf], [torch.nan, 1.0, -torch.inf]):
        assert not agrees(torch.tensor(wrong), expected, expected.double())
    assert not agrees(torch.tensor([10**6 + 1]), *[torch.tensor([10**6])] * 2)


def outcomes(pool, cases):
    jobs, found = [pool.submit(Job(case)) for case in cases], {}
    while len(found) < len(jobs):
        found.update(pool.poll())
    return [found[job] for job in jobs]


def test_inductor_runs_static_and_dynamic_cases(device):
    def build(ops, x):
        # On the CPU a vector's sine comes from torch's library, which the kernel must find when it is loaded.
        return ops.sum(ops.pad(ops.cast(ops.mul(x, ops.sin(x)), HALF), [1, 2]), [1])

    with Pool("inductor", device, 1) as pool:
        found = outcomes(pool, [case_of(build, HALF, (5, 19), declared) for declared in ((5, 19), (-1, -1))])
    assert [outcome.passed for outcome in found] == [True, True], found
    assert ("isa" if device == "cpu" else "triton") in pool.environment


def test_inductor_without_a_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(MissingTargetError, match="apt install g"), Pool("inductor", "cpu", 1):
        pass


def test_the_fusers_backend_passes_only_what_it_fused(device):
    target = load_target("fuser-backend", device)
    assert run_case(target, case_of(lambda ops, x: ops.sum(ops.pad(ops.neg(x), [1, 2]), [1]), shape=(5, 19))).passed
    view = case_of(lambda ops, x: ops.permute(x, [1, 0]), shape=(5, 19))
    assert run_case(target, view).skipped == "nothing was left to compile"
