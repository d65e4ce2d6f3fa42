"""The campaign over time, as SVG geometry."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fuzz.campaign.ledger import Ledger, Moment
from fuzz.report.cards import Card

_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 520, 10, 190  # of the plot, in a picture of 540 by 216
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200)
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BINS = 48


@dataclass
class Chart:
    seconds: float
    highest: float
    whole: bool = False  # whether values are counts
    lines: dict[str, str] = field(default_factory=dict)  # SVG paths, by name
    dots: list[tuple[float, float, Card]] = field(default_factory=list)
    left, right, bottom = _LEFT, _RIGHT, _BOTTOM

    def __post_init__(self) -> None:
        self.seconds = max(self.seconds, 1)
        self._step = _round_step(max(self.highest / 4, 1 if self.whole else 0.01))
        self.highest = self._step * max(math.ceil(self.highest / self._step), 1)

    def x(self, seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * seconds / self.seconds, 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / self.highest, 1)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        step = next((step for step in _TIME_STEPS if self.seconds / step <= 8), 0)
        step = step or int(86400 * _round_step(max(self.seconds / 8 / 86400, 1)))
        unit = next(unit for unit, seconds in _UNITS.items() if step % seconds == 0)
        return [(self.x(at), f"{at // _UNITS[unit]}{unit}") for at in range(0, int(self.seconds) + 1, step)]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        values = (number * self._step for number in range(round(self.highest / self._step) + 1))
        return [(self.y(value), f"{value:g}") for value in values]

    def add_steps(self, name: str, steps: Iterable[tuple[float, float]], end: float) -> None:
        """A line that takes each value at its time, and holds the last until `end`."""
        moves = "".join(f"H{self.x(seconds)}V{self.y(value)}" for seconds, value in steps)
        self.lines[name] = f"M{_LEFT} {_BOTTOM}{moves}H{self.x(end)}"


def discoveries(ledger: Ledger, cards: Sequence[Card]) -> Chart:
    in_order = sorted(cards, key=lambda card: card.finding.first_seconds)
    steps = [(card.finding.first_seconds, number) for number, card in enumerate(in_order, 1)]
    chart = Chart(ledger.tally.seconds, len(cards), whole=True)
    chart.add_steps("findings", steps, ledger.tally.seconds)
    chart.dots = [(chart.x(at), chart.y(number), card) for (at, number), card in zip(steps, in_order, strict=True)]
    return chart


def throughput(ledger: Ledger) -> Chart:
    """Runs a second. A campaign that kept no timeline has only its mean."""
    tally, moments = ledger.tally, [Moment(0, 0, 0, 0)]
    for moment in ledger.timeline or [Moment(tally.seconds, tally.cases, tally.attempts, 0)]:
        if moment.seconds - moments[-1].seconds > max(tally.seconds / _BINS, 0.001):
            moments.append(moment)
    spans = [(before, after, after.seconds - before.seconds) for before, after in pairwise(moments)]
    rates = {"cases": [(before.seconds, (after.cases - before.cases) / span) for before, after, span in spans]}
    if tally.attempts:
        rates["attempts"] = [
            (before.seconds, (after.attempts - before.attempts) / span) for before, after, span in spans
        ]
    chart = Chart(tally.seconds, max((rate for steps in rates.values() for _, rate in steps), default=0))
    for name, steps in rates.items():
        chart.add_steps(name, steps, moments[-1].seconds)
    return chart


def _round_step(least: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
