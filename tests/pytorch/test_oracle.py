"""The sampled oracle: what it must catch, and what it must allow."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from fuzz import sources
from fuzz.errors import Skip
from fuzz.languages import language_of
from oracles.sampled import Expectation, Guard, UndefinedError, openness, with_gradients
from oracles.sampled.calls import copied

RANDOM = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
WHOLE = (RANDOM * 3).round()


def verdict(function, other, *inputs):
    expectation, given = Expectation(function, inputs), copied(inputs)
    return expectation.judge(with_gradients(other, given), given)


def leaf(tensor):
    return tensor.clone().requires_grad_()


def one(function):
    return lambda *inputs: (function(*inputs),)


def stale(x, buffer):
    buffer.add_(1)
    return x * (buffer - 1).detach() + (x - x.detach())


@pytest.mark.parametrize(
    ("symptom", "function", "other", "inputs"),
    [
        ("values", lambda x: x.sum(1), lambda x: x.sum(1).nextafter(torch.tensor(1e9)), [WHOLE]),
        ("values", lambda x: x.softmax(1), lambda x: x.softmax(1) * 1.001, [RANDOM]),
        ("values", lambda x: x.exp(), lambda x: x.float().exp().double(), [RANDOM.double()]),
        ("values", lambda x: x + 100, lambda x: (x.int() + 100).clamp(max=127).char(), [WHOLE.char() * 9]),
        ("values", lambda x: x.argmax(1), lambda x: 39 - x.flip(1).argmax(1), [WHOLE.clamp(max=1)]),
        ("nan", lambda x: x.log().relu(), lambda x: x.log().nan_to_num().relu(), [RANDOM]),
        ("dtype", lambda x: x.half(), lambda x: x.bfloat16(), [WHOLE]),
        ("shape", lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True), [WHOLE]),
        ("sharing", lambda x: x.clone(), lambda x: x, [WHOLE]),
        ("sharing", lambda x: x[1:], lambda x: x[1:].clone(), [WHOLE]),
        ("input-changed", lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, [WHOLE]),
        ("requires-grad", lambda x: x.detach() * 2, lambda x: x * 2, [leaf(WHOLE)]),
        ("gradient", lambda x, b: x * (b.add_(1) - 1), stale, [leaf(WHOLE), WHOLE.clone()]),
    ],
)
def test_it_catches(symptom, function, other, inputs):
    assert verdict(one(function), one(function), *inputs)
    assert verdict(one(function), one(other), *inputs).symptom == symptom


AT = torch.tensor([0, 1, 0])
EXTREMES = torch.tensor([1e-30, 1e-30, torch.inf])
HUGE_ROW = torch.tensor([[-3e38, 0.5, 1.0], [1.0, 2.0, 4.0]])


def clashing(x, order):
    """Row 0 is written five times."""
    return x.index_put([torch.zeros(5, dtype=torch.int64)], x[order])


def plain_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def padded(x):
    """Whether an infinite weight meets the padding depends on the kernel, and so on the dtype."""
    weight = torch.ones(4, 1, 1, 3)
    weight[2, 0, 0, :2] = torch.tensor([-torch.inf, -3e38])
    return functional.conv2d(x, weight, x[0].flatten(), stride=[2, 1], padding=[0, 2], groups=4)


UP, DOWN = [1, 2, 3, 4, 5], [5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("function", "other", "x"),
    [
        (lambda x: x.sum(1), lambda x: x.flip(1).cumsum(1)[:, -1], RANDOM - RANDOM.mean(1, True)),
        (lambda x: (x * 3 + 1) / 7, lambda x: ((x.float() * 3 + 1) / 7).half(), RANDOM.half()),
        (lambda x: x * 6e4 / 6e4, lambda x: x * 1, RANDOM.half()),
        (lambda x: (x / 41 * 41).floor(), lambda x: (x * (1 / 41) * 41).floor(), WHOLE * 41),
        (lambda x: x / 3 * 3 == x, lambda x: x == x, RANDOM),
        (lambda x: functional.gelu(x), lambda x: x / 2 * (1 + (x * 0.5**0.5).erf()), RANDOM * 3),
        (lambda x: x.topk(3).indices, lambda x: 39 - x.flip(1).topk(3).indices, WHOLE),
        (lambda x: x.index_put([AT], x[3:]), lambda x: x.index_put([AT.flip(0)], x[3:].flip(0)), WHOLE),
        (lambda x: (x * 1e9).char(), lambda x: (x * 1e9).clamp(-128, 127).char(), WHOLE),
        (lambda x: 1 / (-x).relu(), lambda x: 1 / (-x).relu().abs(), WHOLE),
        (lambda x: x.cosh(), lambda x: x.double().cosh().float(), torch.full([64], -89)),
        (lambda x: torch.var_mean(x)[1], lambda x: x.mean(), EXTREMES.flip(0)),
        (lambda x: functional.group_norm(x, 40, x[0]).bool(), lambda x: (x - x).bool(), RANDOM),
        (lambda x: torch.var_mean(padded(x), 1)[1], lambda x: padded(x).mean(1), RANDOM[:2, :4, None, None] * 1e15),
        (lambda x: torch.empty_like(x) + torch.inf, lambda x: x * torch.nan, WHOLE),
        (lambda x: x.prod(), lambda x: x.flip(0).prod(), EXTREMES),
        (lambda x: x.prod().bool(), lambda x: x.flip(0).prod().bool(), torch.tensor([0, 1e30, 1e30])),
        (lambda x: x.std().isinf(), lambda x: x.var().sqrt().isinf(), torch.tensor([0, 1e30, 1])),
        (lambda x: x.var(), lambda x: x.square().sum() / 9, torch.tensor([7e18, -7e18] * 5)),
        (lambda x: (x.byte() == 0).all(), lambda x: (x.clamp(min=0).byte() == 0).all(), -torch.ones(40)),
        (lambda x: clashing(x, UP) == -1, lambda x: clashing(x, DOWN) == -1, WHOLE),
        (lambda x: (clashing(x, UP).t() * 2).eq_(-2), lambda x: (clashing(x, DOWN).t() * 2).eq_(-2), WHOLE),
        (lambda x: functional.layer_norm(x, [3]).abs() < 0.1, lambda x: plain_norm(x).abs() < 0.1, HUGE_ROW),
        (lambda x: functional.group_norm(x, 1).cummin(0)[1], lambda x: plain_norm(x).cummin(0)[1], HUGE_ROW.flip(0)),
    ],
)
def test_it_allows(function, other, x):
    assert verdict(one(function), one(other), x)


def test_the_parts_of_a_gradient_may_add_in_any_order():
    def weighted(*factors):
        return one(lambda x: sum(x * each for each in factors))

    zeros = torch.zeros(8)
    assert verdict(weighted(1e-5, 4, -4), weighted(4, -4, 1e-5), leaf(zeros))
    assert verdict(weighted(1e-5, 4, -4), weighted(1e-2, 4, -4), leaf(zeros)).symptom == "gradient"


@pytest.mark.parametrize(
    ("function", "x"),
    [(lambda x: clashing(x, UP) == -1, WHOLE), (lambda x: functional.layer_norm(x, [3]) < 0.1, HUGE_ROW)],
)
def test_only_the_open_row_is_undecided(function, x):
    allowed = Expectation(one(function), [x]).allowances()[0]
    assert allowed[0].isinf().all()
    assert not allowed[1:].any()


def test_open_positions_of_a_pooling_stay_inside_its_input():
    seen = []

    class Op:
        overloadpacket = torch.ops.aten.max_pool2d_with_indices_backward
        _schema = overloadpacket.default._schema

        def __call__(self, indices):
            seen.append(indices.tolist())
            return indices.float()

    indices = torch.tensor([1, 3])
    openness.reached(Op(), {"indices": indices}, {id(indices): torch.tensor([True, False])})
    assert seen == [[0, 3], [3, 3]]


def test_an_open_element_is_decided_again_once_overwritten():
    allowed = Expectation(one(lambda x: torch.empty_like(x).copy_(x) == -1), [WHOLE]).allowances()[0]
    assert not allowed.any()


def test_it_allows_what_eager_gives_in_a_longer_tensor():
    in_vectors = one(lambda x: torch.cat([x, torch.full([127], 0.5)]).logit()[:1])
    assert verdict(one(torch.logit), in_vectors, leaf(torch.tensor([-0.0])))


def test_the_text_shows_the_inputs_at_the_first_bad_element():
    x = torch.tensor([1.0, -7.0])
    found = verdict(one(lambda x, y: x % y), one(lambda x, y: x.fmod(y)), x, 4)
    assert str(found).endswith("at [1], expected 1.0 exactly, got -3.0; there, input 0 was -7.0, input 1 is 4")


def test_inputs_are_left_unchanged_and_keep_their_common_memory():
    x = torch.zeros(4)
    assert Expectation(one(lambda x, y: x.add_(1)[1:] + y), [x, x[1:]]).values[0].tolist() == [2, 2, 2]
    assert not x.any()


@pytest.mark.parametrize(
    "undefined",
    [
        lambda: torch.ones(4).unfold(0, 2, 1).add_(1),
        lambda: torch.tensor([-(2**63)]).div(-1, rounding_mode="trunc"),
        lambda: functional.max_pool1d(torch.ones(2, 1, requires_grad=True), 2, 2, 1, 2),
        lambda: functional.max_pool3d(torch.ones(8, 1, 6, 1, requires_grad=True), 2, 2, 1, 2, ceil_mode=True),
    ],
)
def test_what_has_no_meaning_is_refused_before_it_runs(undefined):
    with pytest.raises(UndefinedError), Guard():
        undefined()


@pytest.mark.parametrize(
    "operands",
    [
        lambda x, y: ([x, x], [y, y]),
        lambda x, y: ([x, y], [y, x[:1]]),
        lambda x, y: ([x[1:]], [x[:-1]]),
        lambda x, y: ([x, y], y[0]),
    ],
)
def test_a_list_op_with_a_race_is_refused_where_it_runs_in_parallel(monkeypatch, operands):
    monkeypatch.setattr("oracles.sampled.guard._are_parallel", bool)
    x, y = torch.ones(2, 4)
    with Guard():
        torch._foreach_mul_([x, y], [x, y])
        with pytest.raises(UndefinedError):
            torch._foreach_mul_(*operands(x, y))


def test_a_campaign_skips_a_list_op_that_races_on_its_device(monkeypatch):
    (source,) = sources.load(Path(__file__).parents[2] / "corpus/entries/torch/foreach-on-overlapping-views.json")
    case, language = source.entry.case, language_of(source.entry.case)
    (inputs,) = language.make_calls(case, "cpu")
    assert language.expect(case, inputs, "cpu", None)
    monkeypatch.setattr("oracles.sampled.guard._are_parallel", bool)
    with pytest.raises(Skip, match="a write to a list's tensor"):
        language.expect(case, inputs, "cpu", None)


def test_a_dilated_window_with_one_element_has_a_gradient():
    x = torch.ones(1, 2, requires_grad=True)
    with Guard():
        functional.max_pool1d(x, 2, 1, 1, 2).sum().backward()
    assert x.grad.tolist() == [[1, 1]]


def test_a_list_op_runs_in_order_on_a_cpu():
    x = torch.ones(4)
    with Guard():
        torch._foreach_add_([x, x], [x, x])
    assert x.tolist() == [4] * 4
