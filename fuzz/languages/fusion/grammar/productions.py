"""The list of productions, and the step that applies one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from fuser.ir import OPS, DataType, Family
from fuzz.languages.fusion.grammar import indexing, library, movement, pointwise, reductions
from fuzz.languages.fusion.grammar.builder import Builder, Reject, Term
from fuzz.languages.fusion.grammar.families import FAMILIES
from fuzz.languages.fusion.grammar.layers import LAYERS
from fuzz.languages.fusion.grammar.motifs import MOTIFS
from fuzz.languages.fusion.grammar.style import Trait
from fuzz.languages.fusion.grammar.updates import UPDATES


class Production(NamedTuple):
    feature: str  # what it leads to, for steering
    build: Callable[[Builder], Term]
    weight: float
    op: str | None = None  # set where it makes one op, and whatever that needs


_BY_NAME: dict[str, Callable[[Builder], Term]] = {
    "cast": pointwise.cast, "broadcast": movement.broadcast, "broadcast_in_dim": movement.broadcast_in_dim,
    "expand": movement.expand, "reshape": movement.reshape, "squeeze": movement.squeeze, "permute": movement.permute,
    "slice": movement.slice_, "select": movement.select, "pad": movement.pad, "cat": movement.cat,
    "triu": movement.triu, "embedding_fwd": indexing.embedding, "scatter": indexing.scatter,
    "index_put_accumulate": indexing.accumulate_rows, "matmul": library.matmul, "linear": library.linear,
    "sdpfa_fwd": library.attention, "sdpfa_bwd": library.attention_gradients,
}  # fmt: skip
_BY_FAMILY: dict[Family, Callable[..., Term]] = {
    Family.POINTWISE: pointwise.pointwise,
    Family.IDENTITY: pointwise.identity,
    Family.REDUCTION: reductions.reduce,
    Family.GATHER: indexing.gather,
    Family.SCATTER: indexing.combining_scatter,
    Family.FACTORY: indexing.factory,
    Family.SCAN: reductions.scan,
    Family.RANDOM: indexing.random,
    Family.SORT: library.sort,
}
_WEIGHTS = {
    "cast": 12, "reshape": 12, "slice": 13, "pad": 13, "cat": 11, "permute": 10, "broadcast_in_dim": 6, "sum": 16,
    "max": 8, "min": 5, "set": 1.5, "segment_set": 2, "triu": 2, "embedding_fwd": 2, "welford": 1.5,
    "cumsum": 4, "scatter": 4, "scatter_add": 4,
    **dict.fromkeys(("scatter_prod", "scatter_max", "scatter_min"), 1.5),
    **dict.fromkeys(("cumprod", "cummax", "cummin", "matmul", "linear"), 1.5),
    **dict.fromkeys(("index_put_accumulate", "sdpfa_fwd", "topk", "argsort"), 1),
    **dict.fromkeys(("uniform", "normal", "rand_like", "randn_like", "sdpfa_bwd"), 0.3),
}  # fmt: skip
_FAMILY_WEIGHT, _MOTIF_WEIGHT = 2.8, 2.2


def _single(name: str) -> Production:
    family = OPS[name].family
    build = _BY_NAME.get(name) or partial(_BY_FAMILY[family], name=name)
    weight = pointwise.weight(name) if family is Family.POINTWISE else _WEIGHTS.get(name, 3)
    return Production(f"op:{name}", build, weight, name)


# Simplest first, which is the way that Hypothesis shrinks. `size` is made wherever an extent is needed.
PRODUCTIONS = (
    *(_single(name) for name, op in OPS.items() if op.family is not Family.SIZE),
    Production("form:scalar-op", pointwise.scalar_op, 6),
    *(Production(feature, build, _FAMILY_WEIGHT) for feature, build in FAMILIES),
    *(Production(f"motif:{build.__name__}", build, _MOTIF_WEIGHT) for build in MOTIFS),
    *(Production(feature, build, _MOTIF_WEIGHT) for feature, build in (*LAYERS, *UPDATES)),
)


def draw_menu(builder: Builder) -> dict[Production, float]:
    """This case's weight for each production that the limits allow. About half are all but switched off."""
    menu = {}
    for production in PRODUCTIONS:
        if production.op is None or production.op in builder.limits.usable:
            weight = production.weight * builder.steering.boost(production.feature)
            if builder.has(Trait.LONG) and production.op in ("sum", "max", "min", "var_mean", "cumsum"):
                weight *= 10
            elif builder.has(Trait.INPLACE) and production.feature == Trait.INPLACE.value:
                weight *= 8
            elif builder.dice.chance(0.5):
                weight *= 0.001
            menu[production] = weight
    return menu


def grow(builder: Builder, menu: Mapping[Production, float], first: Production | None = None) -> bool:
    """Applies `first`, or else any production that fits. False if none of many tries does."""
    for tries in range(60):
        production = first if first and tries < 2 else builder.dice.weighted(menu)
        if tries > 20:
            production = builder.dice.choice([each for each in menu if each.op])
        if builder.attempt(_apply, production, tries < 10):
            return True
    return False


def _apply(builder: Builder, production: Production, choosy: bool) -> Term:
    result = production.build(builder)
    if choosy and not builder.limits.timed and _is_dull(result) and builder.dice.chance(0.9):
        raise Reject
    return result


def _is_dull(term: Term) -> bool:
    """Whether its elements are probably all equal, or overflow."""
    found = term.range
    return (found.low == found.high and term.op != "full") or found.magnitude > (
        6e4 if term.dtype is DataType.Half else 1e7
    )
