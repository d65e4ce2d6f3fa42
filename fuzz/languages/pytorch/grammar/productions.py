"""The steps that a program is made of: one operator, or a motif that public bug reports keep showing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from corpus.pytorch.operators import OPERATORS
from fuzz.languages.pytorch.grammar import arithmetic, layers, movement
from fuzz.languages.pytorch.grammar.builder import Reject, Term
from fuzz.languages.pytorch.grammar.draws import Draws
from fuzz.languages.pytorch.grammar.table import ANY, AXES, Row
from fuzz.steering import Steering

_FAMILIES = {
    "pointwise": 16, "cast": 2.5, "view": 7, "size": 0.2, "write": 2, "foreach": 1.5, "movement": 5, "reduction": 5,
    "scan": 1.2, "sort": 1, "index": 4, "pool": 2.5, "resize": 1.2, "norm": 2, "loss": 1.5, "matmul": 2,
    "convolution": 0.8, "factory": 1.5, "copy": 0.5,
}  # fmt: skip
# Times as likely as the others of their family.
_COMMON = {
    "add": 12, "mul": 12, "sub": 5, "div": 4, "where": 5, "relu": 4, "clamp": 3, "getitem": 8, "view": 5, "sum": 6,
    "cat": 8, "pad": 8, "interpolate": 6, "to": 6, "detach": 3, "transpose": 2, "setitem": 40, "copy_": 25, "add_": 25,
    "mul_": 15, "zero_": 6, "fill_": 6, "index_put_": 6, "masked_fill_": 4, "scatter_": 3, "scatter_add_": 3,
    "index_add_": 3, "max_pool2d": 3, "avg_pool2d": 3, "conv2d": 3, "linear": 3, "matmul": 3,
}  # fmt: skip


def _by_op(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """An op's row serves its form in place too."""
    found = defaultdict(list)
    for row in rows:
        for name in (name + suffix for name in row.ops.split() for suffix in ("", "_")):
            if name in OPERATORS:
                found[name].append(row)
    return dict(found)


_VIEWS = {name: rows for name, rows in _by_op(movement.VIEWS).items() if not OPERATORS[name].writes}
_NO_OPS = {name: rows for name, rows in _by_op(movement.NO_OPS).items() if not OPERATORS[name].writes}
ROWS = _NO_OPS | _by_op((*arithmetic.ROWS, *movement.VIEWS, *movement.ROWS, *layers.ROWS))


class Productions:
    def __init__(self, draws: Draws, steering: Steering | None) -> None:
        self._draws, self._dice = draws, draws.dice
        self._boost = (steering or Steering()).boost
        self._families: dict[str, dict[str, float]] = defaultdict(dict)
        for name in sorted(draws.limits.ops):
            self._families[OPERATORS[name].family][name] = _COMMON.get(name, 1) * self._boost(f"op:{name}")
        self._writing = self._dice.choice((0, 0.5, 1, 2)) * ("write" in self._families)

    def step(self) -> None:
        weights: dict[Callable[[], object], float] = {
            self._operator: 20,
            self._no_op: 0.8 + self._writing,
            self._write_through_view: 5 * self._writing,
            self._write_from_itself: 1.5 * self._writing,
            self._draws.alias_of_an_input: 0.7 * self._writing,
            self._write_after_use: 1.5 * self._writing * (1 + self._draws.gradients),
            self._without_gradients: 2 * self._draws.gradients,
        }
        self._dice.weighted(weights)()

    def _operator(self, family: str = "", x: Term | None = None) -> Term:
        family = family or self._dice.weighted({each: _FAMILIES[each] for each in self._families})
        return self._one_of(self._families.get(family, {}), ROWS, x)

    def _one_of(self, weights: Mapping[str, float], rows: Mapping[str, list[Row]], x: Term | None) -> Term:
        if not weights:
            raise Reject
        name = self._dice.weighted(weights)
        row = self._dice.choice(rows[name])
        x = x or self._draws.operand(row.needs)
        if x.rank not in row.needs.ranks or not row.needs.takes(x.dtype):
            raise Reject
        positional, keywords = row.arguments(self._draws, x)
        # As an optimizer does, since autograd refuses a write to a parameter.
        self._draws.no_grad |= name.endswith("_") and x.values[0].requires_grad and self._dice.chance(0.3)
        return self._draws.call(name, *positional, **keywords)

    def _view(self, x: Term) -> Term:
        return self._one_of({name: _COMMON.get(name, 1) for name in _VIEWS}, _VIEWS, x)

    def _read(self, x: Term) -> Term:
        return self._operator(self._draws.pick("pointwise", "pointwise", "pointwise", "reduction", "movement"), x)

    def _no_op(self) -> None:
        """And a write that shows whether it gave a fresh tensor."""
        x = self._draws.operand(ANY)
        same = self._one_of(dict.fromkeys(_NO_OPS, 1), _NO_OPS, x)
        self._draws.kept.append(same)
        if self._writing and self._dice.chance(0.6):
            self._operator("write", self._draws.pick(x, same))

    def _write_through_view(self) -> None:
        """With the base read before and after."""
        view = base = self._draws.operand(AXES)
        if self._dice.chance(0.4):
            self._read(base)
        for _ in range(self._draws.pick(0, 1, 1, 1, 2)):
            view = self._view(view)
        self._operator("write", view)
        if self._dice.chance(0.5):
            self._read(base)
        else:
            self._draws.kept.append(base)

    def _write_from_itself(self) -> None:
        """The source is computed from other elements of the target, so the two must not share a loop."""
        draws, x = self._draws, self._draws.operand(AXES)
        target, how = x, draws.pick("flip", "roll", "shift", "transpose", "sum")
        if how == "shift":
            before, ends = [...] * draws.pick(0, 1), self._dice.sample([slice(1, None), slice(-1)], 2)
            target, source = (draws.call("getitem", x, [*before, end]) for end in ends)
        else:
            dim = draws.dim(x)
            rest = {"flip": ([dim],), "roll": (1, dim), "transpose": (0, -1), "sum": (dim, True)}[how]
            source = draws.call(how, x, *rest)
        if how in ("shift", "transpose") or self._dice.chance(0.4):
            source = draws.call("clone", source) if self._dice.chance(0.3) else draws.call("mul", source, 2)
        draws.call(draws.pick("copy_", "copy_", "add_", "mul_"), target, source)
        draws.kept.append(x)

    def _write_after_use(self) -> None:
        """A buffer that a backward pass may want to compute from again."""
        draws, x = self._draws, self._draws.operand(ANY)
        gradients, draws.gradients = draws.gradients, False
        try:
            buffer = draws.like(x)
        finally:
            draws.gradients = gradients
        draws.call(draws.pick("mul", "mul", "add"), x, self._operator("pointwise", buffer))
        self._operator("write", self._view(buffer) if self._dice.chance(0.3) else buffer)

    def _without_gradients(self) -> None:
        self._draws.no_grad = True
        for _ in range(self._draws.pick(1, 1, 2)):
            self._operator(self._draws.pick("pointwise", "view", "write", ""))
