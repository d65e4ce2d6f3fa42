"""The minimizer's promises: one symptom, valid candidates, budgets, flakiness, and scale."""

import random
from dataclasses import replace

import pytest

from fuser import FusionError
from fuzz.grammar import Limits, generate
from fuzz.languages.fusion.shrinking.subject import Subject
from fuzz.minimize import Minimizer, engine, minimize
from oracles.failures import Failure, hang
from tests.minimize.faults import (
    PLANTED,
    SECOND,
    batched,
    build,
    edges,
    long_chain,
    on_pattern,
    ops,
    recipe,
    shrink,
    tensors,
    when,
)
from tests.minimize.test_passes import ROTARY, largest_input

PATTERN = ("slice", "neg")
JUDGE = on_pattern(*PATTERN)


@pytest.mark.parametrize("other", [SECOND, Failure("crash", PLANTED.symptom)])
def test_another_failure_is_no_reproduction(other):
    result = shrink(ROTARY, lambda case: JUDGE(case) or other)
    assert ops(result.case) == list(PATTERN) and result.failure == PLANTED


@pytest.mark.parametrize("seed", range(12))
def test_generated_cases_give_only_valid_candidates(seed):
    rng = random.Random(seed)
    case = generate(rng, Limits(min_ops=8, max_ops=12, max_elements=512, huge=False))
    # Needing several ops makes the shape and detail passes work on more than a pair.
    needed = set(rng.sample(ops(case), 4))
    result = shrink(case, when(lambda case: needed <= set(ops(case))), max_attempts=80)
    assert len(ops(result.case)) <= len(needed) + 1


@pytest.mark.parametrize("seed", range(3))
def test_attempts_may_be_told_in_any_order(seed):
    rng, minimizer, running, widest = random.Random(seed), Minimizer(ROTARY, PLANTED), [], 0
    while not minimizer.done:
        while len(running) < 6 and (attempt := minimizer.ask()):
            running.append(attempt)
        widest = max(widest, len(running))
        if running:
            attempt = running.pop(rng.randrange(len(running)))
            minimizer.tell(attempt, JUDGE(attempt.case))
        else:
            assert minimizer.done
    assert widest >= 4 and minimizer.ask() is None
    assert ops(minimizer.result.case) == list(PATTERN) and largest_input(minimizer.result.case) == 1
    with pytest.raises(ValueError, match="not yet told"):
        minimizer.tell(attempt, None)


def test_the_result_is_a_fixed_point_and_the_counts_add_up():
    result = shrink(ROTARY, JUDGE, batch=3)
    assert sum(count.attempts for count in result.passes.values()) == result.attempts
    assert result.passes["cut_ops"].wins > 0
    assert shrink(result.case, JUDGE).case == result.case


@pytest.mark.parametrize("seed", range(4))
def test_a_flaky_failure_is_retried_and_labelled(seed):
    rng = random.Random(seed)
    result = minimize(ROTARY, PLANTED, batched(lambda case: JUDGE(case) if rng.random() < 0.4 else None))
    assert ops(result.case) == list(PATTERN) and largest_input(result.case) == 1
    assert result.flaky and result.reruns == 20 and 2 <= result.reproduced <= 14
    assert result.label == f"flaky: failed in {result.reproduced} of 20 reruns"


def test_a_failure_that_never_recurs_is_left_as_it_is():
    result = minimize(ROTARY, PLANTED, batched(lambda case: None))
    assert (result.case, result.attempts, result.label) == (ROTARY, 20, "flaky: failed in 0 of 20 reruns")


def test_a_hang_is_minimized_frugally():
    judge = when(JUDGE, hang(60))
    frugal, thorough = shrink(ROTARY, judge), shrink(ROTARY, judge, frugal=False)
    assert ops(frugal.case) == list(PATTERN) and largest_input(frugal.case) == 1
    assert frugal.attempts < thorough.attempts


def test_budgets_keep_the_best_so_far(monkeypatch):
    result = shrink(ROTARY, JUDGE, max_attempts=7, batch=3)
    assert result.attempts == 7 and not result.finished and len(ops(result.case)) < len(ops(ROTARY))

    clock = [0]
    monkeypatch.setattr(engine.time, "monotonic", lambda: clock[0])
    result = shrink(ROTARY, JUDGE, seconds=5, on_progress=lambda _: clock.__setitem__(0, clock[0] + 1))
    assert result.attempts == 5 and not result.finished


def test_ctrl_c_keeps_the_best_so_far():
    def interrupt_after_a_win(result):
        if result.case != ROTARY:
            raise KeyboardInterrupt

    result = shrink(ROTARY, JUDGE, on_progress=interrupt_after_a_win)
    assert not result.finished and 2 < len(ops(result.case)) < len(ops(ROTARY))


def test_an_invalid_case_is_refused_with_the_cause():
    with pytest.raises(FusionError, match="expected size 12 at axis 0"):
        Minimizer(replace(ROTARY, calls=((ROTARY.calls[0][0], recipe([5, 16])),)), PLANTED)
    with pytest.raises(FusionError, match="expected 2 recipes"):
        Minimizer(replace(ROTARY, calls=((),)), PLANTED)


def test_a_huge_case_is_shrunk_without_being_built():
    case = build(lambda ops, x: ops.neg(ops.reshape(ops.exp(x), [2**11, 2**22])), recipe([2**16, 2**17]))
    result = minimize(case, PLANTED, batched(on_pattern("reshape", "neg")))
    assert tensors(result.case)[0].shape == ()


def test_work_grows_linearly_with_the_program(monkeypatch):
    def ops_checked(length):
        checked, check = [], Subject.of
        with monkeypatch.context() as patch:
            patch.setattr(Subject, "of", lambda draft: checked.append(len(draft.program.nodes)) or check(draft))
            result = minimize(long_chain(length), PLANTED, batched(on_pattern("erf", "neg")))
        assert edges(result.case.program) == [("erf", "neg")] and result.attempts < 60
        return sum(checked)

    assert ops_checked(2000) < 20 * ops_checked(200)
