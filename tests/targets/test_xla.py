"""JAX runs only in workers and in repros here, since its threads would not survive another test's fork."""

import ast
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from corpus.store import find_entries, read_entry, shipped_corpus
from fuser.ir import OPS, DataType, Output
from fuzz.grammar import Limits, case_at
from fuzz.pool import Pool
from fuzz.replay import replay_on
from fuzz.targets import MissingTargetError, load_target, xla
from fuzz.targets.xla.spelling import SPELLINGS
from tests.targets.helpers import case_of
from tests.test_docs import PACKAGES, PUBLIC

needs_jax = pytest.mark.skipif(find_spec("jax") is None, reason="needs jax")
FINDINGS = {path.stem: read_entry(path) for path in find_entries(shipped_corpus() / "xla")}


@pytest.fixture(scope="module")
def pool():
    with Pool("xla", "cpu", 1) as pool:
        yield pool


@pytest.fixture
def target(monkeypatch):
    """One that can print and refuse cases, and not run them."""
    monkeypatch.setattr(xla, "find_spec", lambda name: True)
    monkeypatch.setattr(xla, "import_module", lambda name: xla)
    return load_target("xla", "cpu")


def static(build, dtype=DataType.Float):
    return case_of(build, dtype, shape=(4, 3), declared=[4, 3])


def test_it_imports_only_public_names():
    used = set()
    for path in Path(xla.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                used.update((node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                used.update((alias.name, None) for alias in node.names)
    ours = [(module, name) for module, name in used if module.split(".")[0] in PACKAGES and ".xla" not in module]
    assert ours and [(module, name) for module, name in ours if name not in PUBLIC.get(module, ())] == []


def test_it_says_what_is_missing(monkeypatch):
    with pytest.raises(MissingTargetError, match="--device cpu"):
        load_target("xla", "cuda")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(MissingTargetError, match=r"pip install 'fusefuzz\[xla\]'"):
        load_target("xla", "cpu")


def test_it_leaves_out_only_the_ops_that_the_docs_list():
    random = {"uniform", "normal", "rand_like", "randn_like"}
    assert OPS.keys() ^ SPELLINGS.keys() == random | {"sdpfa_fwd", "sdpfa_bwd", "erfcinv", "lgamma", "stride_order"}


def test_it_takes_all_that_is_drawn_for_it_and_prints_it(target):
    limits, seeds = target.narrow(Limits(max_ops=8, max_elements=64)), [case_at(0, index) for index in range(5)]
    for index in range(40):
        case = case_at(1, index, limits, seeds=seeds)
        assert target.unsupported(case) is None
        assert "fuzz" not in ast.unparse(ast.parse(target.repro(case)))


def test_other_cases_have_a_reason_and_no_repro(target):
    plain = static(lambda ops, x: ops.neg(x))
    written = Output(plain.program.outputs[0].value, alias=plain.program.inputs[0].value)
    for case, reason in [
        (replace(plain, program=replace(plain.program, outputs=(written,))), "writes to inputs"),
        (static(lambda ops, x: ops.lgamma(x)), "lgamma"),
        (static(lambda ops, x: ops.pow(x, x), DataType.Int), "pow of integers"),
    ]:
        assert (target.unsupported(case), target.repro(case)) == (reason, None)
    assert target.repro(replace(plain, calls=((),))) is None


@needs_jax
def test_what_it_does_by_design_is_no_finding(pool):
    cases = [
        static(lambda ops, x: ops.sum(ops.sum(ops.div(x, 7.0), [0]), [0])),
        static(lambda ops, x: ops.mul(ops.mul(x, 1e-40), 1e30)),
        static(lambda ops, x: ops.log(ops.exp(ops.mul(x, 100.0)))),
        static(lambda ops, x: ops.cast(ops.var(x, [1]), DataType.Float8_e5m2), DataType.BFloat16),
    ]
    assert [outcome for outcome in pool.run(cases) if not outcome.passed] == []


@needs_jax
def test_shipped_findings_recur(pool):
    """With another release of JAX they may pass."""
    assert all("import jax" in entry.repro for entry in FINDINGS.values())
    entries = [entry for entry in FINDINGS.values() if entry.kind != "hang"]
    assert entries and [result.surprise for _, result in replay_on(pool, entries)] == [None] * len(entries)


@needs_jax
@pytest.mark.parametrize("name", [None, "max-of-many-nans"])
def test_a_repro_fails_exactly_when_its_case_does(pool, target, tmp_path, name):
    case = FINDINGS[name].case if name else static(lambda ops, x: ops.var(ops.erfc(ops.div(x, 3.0)), [1]))
    blocked = f"import sys; sys.modules.update(dict.fromkeys({PACKAGES}))\n"
    (script := tmp_path / "repro.py").write_text(blocked + target.repro(case))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    if pool.run([case])[0].passed:
        assert done.stdout == "passed\n", done.stderr
    else:
        assert name and "AssertionError" in done.stderr
