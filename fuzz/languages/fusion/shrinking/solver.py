"""Shrinks numbers that are tied by sums and products, until the ties hold again. It knows nothing of tensors."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from corpus.groups import Groups

Name = Hashable

# Each step shrinks something, so settling always ends; past this many steps a tie, it is given up as not worth it.
_STEPS_PER_TIE = 64


@dataclass(frozen=True)
class Tie:
    """Both sides have the same sum, or product. With a `step`, the one on the left is ceil(right / step)."""

    left: Sequence[Name]
    right: Sequence[Name]
    product: bool = False
    step: int | None = None

    def total(self, numbers: Iterable[int]) -> int:
        return math.prod(numbers) if self.product else sum(numbers)


@dataclass
class System:
    """Numbers that satisfy their ties, each with the least that it may shrink to."""

    sizes: dict[Name, int] = field(default_factory=dict)
    floors: dict[Name, int] = field(default_factory=dict)
    equal: Groups = field(default_factory=Groups)
    ties: list[Tie] = field(default_factory=list)

    def add(self, name: Name, size: int, floor: int) -> Name:
        self.sizes[name], self.floors[name] = size, min(size, floor)
        return name

    def shrunk(self, caps: Mapping[Name, int]) -> dict[Name, int] | None:
        """Every number, after those in `caps` have come as near their caps as their floors allow. None if stuck."""
        find = self.equal.find
        sizes = {find(name): size for name, size in self.sizes.items()}
        floors = dict.fromkeys(sizes, 0)
        for name, floor in self.floors.items():
            floors[find(name)] = max(floors[find(name)], floor)
        ties = [self._between_groups(tie) for tie in self.ties]
        for tie in ties:
            _raise_floors(tie, sizes, floors)
        for name, cap in caps.items():
            if (group := find(name)) in sizes:
                sizes[group] = max(min(sizes[group], cap), floors[group])
        return {name: sizes[find(name)] for name in self.sizes} if _settle(ties, sizes, floors) else None

    def _between_groups(self, tie: Tie) -> Tie:
        left, right = (Counter(map(self.equal.find, side)) for side in (tie.left, tie.right))
        if tie.step is None:
            left, right = left - right, right - left
        return Tie(list(left.elements()), list(right.elements()), tie.product, tie.step)


def _raise_floors(tie: Tie, sizes: Mapping[Name, int], floors: dict[Name, int]) -> None:
    """A whole is at least what its parts are: a cat of two tensors cannot shrink to one element."""
    if tie.step is not None:
        return
    for whole, parts in ((tie.left, tie.right), (tie.right, tie.left)):
        missing = tie.total(floors[name] for name in parts) > tie.total(floors[name] for name in whole)
        if missing and (len(whole) == 1 or (tie.product and whole)):
            name = max(whole, key=sizes.__getitem__)
            floors[name] = min(sizes[name], tie.total(floors[part] for part in parts))


def _settle(ties: Sequence[Tie], sizes: dict[Name, int], floors: Mapping[Name, int]) -> bool:
    watchers = defaultdict(list)
    for number, tie in enumerate(ties):
        for name in {*tie.left, *tie.right}:
            watchers[name].append(number)
    queue, queued = deque(range(len(ties))), set(range(len(ties)))
    for _ in range(_STEPS_PER_TIE * len(ties)):
        if not queue:
            break
        queued.remove(queue[0])
        changes = _mend(ties[queue.popleft()], sizes, floors)
        if changes is None:
            return False
        for name, size in changes:
            if size < sizes[name]:
                sizes[name] = size
                queue.extend(number for number in watchers[name] if number not in queued)
                queued.update(watchers[name])
    return not queue


def _mend(tie: Tie, sizes: Mapping[Name, int], floors: Mapping[Name, int]) -> list[tuple[Name, int]] | None:
    """Shrinks the larger side to the smaller, or to just under it, whereupon the other side follows."""
    left, right = (tie.total(sizes[name] for name in side) for side in (tie.left, tie.right))
    if tie.step is not None:
        return [(tie.left[0], -(-right // tie.step)), (tie.right[0], left * tie.step)]
    if left == right:
        return []
    names = tie.left if left > right else tie.right
    ranges = [(floors[name], sizes[name]) for name in names]
    found = (_factors if tie.product else _terms)(ranges, min(left, right))
    return None if found is None else list(zip(names, found, strict=True))


def _terms(ranges: Sequence[tuple[int, int]], total: int) -> list[int] | None:
    """A number from each range, adding up to `total`. The largest give way first, so that small terms survive."""

    def capped(cap: int) -> list[int]:
        return [max(low, min(high, cap)) for low, high in ranges]

    cap = bisect_right(range(total + 1), total, key=lambda cap: sum(capped(cap))) - 1
    if cap < 0:
        return None
    terms = capped(cap)
    spare = total - sum(terms)
    for position, higher in enumerate(capped(cap + 1)):
        if spare and higher > terms[position]:
            terms[position], spare = higher, spare - 1
    return terms


def _factors(ranges: Sequence[tuple[int, int]], total: int) -> list[int] | None:
    """A number from each range, with a product of `total` or else a little less."""
    least = math.prod(low for low, _ in ranges)
    nearby = range(total, max(total - 16, 0), -1)
    for target in (*nearby, *(1 << power for power in reversed(range(total.bit_length()))), least):
        if least <= target <= total and (found := _exact_factors(ranges, target)) is not None:
            return found
    return None


def _exact_factors(ranges: Sequence[tuple[int, int]], total: int) -> list[int] | None:
    if not ranges:
        return [] if total == 1 else None
    if math.prod(high for _, high in ranges) < total:
        return None
    low, high = ranges[0]
    even_share = total ** (1 / len(ranges))
    for factor in sorted((each for each in _divisors(total) if low <= each <= high), key=lambda d: abs(d - even_share)):
        if (rest := _exact_factors(ranges[1:], total // factor)) is not None:
            return [factor, *rest]
    return None


def _divisors(number: int) -> Iterator[int]:
    for small in range(1, min(math.isqrt(number), 2**12) + 1):
        if number % small == 0:
            yield from {small, number // small}
