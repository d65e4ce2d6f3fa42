"""What a campaign or a target allows a torch case to hold."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from corpus.pytorch.case import Setting
from corpus.pytorch.operators import FAMILIES, OPERATORS, find_operator
from corpus.pytorch.settings import check_setting
from fuser import FusionError
from fuser.ir import DTYPES, DataType, Kind

DRAWN_DTYPES = tuple(
    each for each in DTYPES if each.kind < Kind.FLOAT or (each.kind, each.itemsize > 1) == (Kind.FLOAT, True)
)
OP_WORDS = {name: [name] for name in OPERATORS}
OP_WORDS |= {family: [name for name, op in OPERATORS.items() if op.family == family] for family in FAMILIES}


@dataclass(frozen=True, kw_only=True)
class TorchLimits:
    """Bounds that every generated or mutated case keeps. Raises ValueError for bounds that no case can keep."""

    ops: Collection[str] = frozenset(OPERATORS)
    dtypes: Collection[DataType] = frozenset(DRAWN_DTYPES)  # of every tensor; names such as "Half" also serve
    min_ops: int = 1
    max_ops: int = 16
    max_elements: int = 2**13  # in any one tensor
    gradients: bool = True
    timed: bool = False  # whether cases are timed ones: large, with one call, and with no varied settings
    config: Mapping[str, Setting] = field(default_factory=dict)  # settings that every case has
    # Settings that a case may have, each group with its chance.
    varied: Sequence[tuple[Mapping[str, Setting], float]] = ()
    repeats: float = 0.0  # the chance that the last call is made again with other values, for what only warm calls do

    def __post_init__(self) -> None:
        asked = {getattr(each, "name", each) for each in self.dtypes}
        dtypes = frozenset(each for each in DRAWN_DTYPES if asked & {each.name, each.value})
        try:
            object.__setattr__(self, "ops", frozenset(find_operator(name).name for name in self.ops))
            for key, value in self.config.items():
                check_setting(key, value)
        except FusionError as error:
            raise ValueError(str(error)) from None
        object.__setattr__(self, "dtypes", dtypes)
        if not dtypes:
            raise ValueError(f"dtypes: torch programs need one of {', '.join(each.name for each in DRAWN_DTYPES)}")
        if self.timed and "threads" in self.config:
            raise ValueError("--config: --speed times eager and the target on one thread, so leave out threads")
        if not self.ops:
            raise ValueError("ops: expected at least one torch operator, got none")
        if not 1 <= self.min_ops <= self.max_ops or self.max_elements < 1:
            raise ValueError(
                f"expected 1 <= min_ops <= max_ops and a positive max_elements, got {self.min_ops}, {self.max_ops} "
                f"and {self.max_elements}"
            )
