"""What the oracle concludes."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

Symptom = Literal[
    "count", "shape", "dtype", "strides", "nan", "values", "input-changed", "sharing", "requires-grad", "gradient"
]


@dataclass(frozen=True)
class Problem:
    symptom: Symptom
    text: str


@dataclass(frozen=True)
class Verdict:
    """`decided_by_output` has, for each output that holds elements, the share whose bounds are tight."""

    problems: tuple[Problem, ...] = ()
    decided_by_output: tuple[float, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def symptom(self) -> Symptom | None:
        """That of the first problem."""
        return self.problems[0].symptom if self.problems else None

    @property
    def decided(self) -> float:
        """The share of elements with tight bounds, averaged over outputs. The others were checked too, loosely."""
        return fmean(self.decided_by_output or [1.0])

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"within bounds ({self.decided:.1%} of elements decided)"
        return "\n".join(problem.text for problem in self.problems)
