"""Lays a program out as a graph that flows downward: in rows, with edges that pass between boxes and never through."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

# In pixels. The text is monospaced, so its width follows from its length.
_CHARACTER, _LINE, _PADDING, _ROW_GAP, _COLUMN_GAP, _MARGIN = 7.3, 16, 10, 32, 16, 4
_MAX_CHARACTERS = 44
_SWEEPS = 4


@dataclass(eq=False)
class Box:
    """`role` is input, output, arithmetic, movement or reduction. A box without lines is a bend in a long edge."""

    role: str = ""
    lines: list[str] = field(default_factory=list)
    sources: list["Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0  # of its middle
    y: float = 0  # of its top
    height: float = 0

    @property
    def shown(self) -> list[str]:
        return [line if len(line) <= _MAX_CHARACTERS else f"{line[: _MAX_CHARACTERS - 1]}…" for line in self.lines]

    @property
    def width(self) -> int:
        return round(max(map(len, self.shown)) * _CHARACTER) + 2 * _PADDING if self.lines else 0


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    edges: list[str]  # SVG paths
    calls: int  # the sizes shown are those of the last


def lay_out(boxes: list[Box], calls: int) -> Drawing:
    rows = _rows(boxes)
    width, height = _spread(rows), _stack(rows)
    edges = [_path(box, position) for box in boxes for position in range(len(box.sources))]
    return Drawing(width, height, boxes, edges, calls)


def _rows(boxes: list[Box]) -> list[list[Box]]:
    """Each box below its sources, and bends added so that every edge joins adjacent rows."""
    readers = defaultdict(list)
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        for source in box.sources:
            readers[source].append(box)
    for box in reversed(boxes):  # an input that is needed late comes in late
        if readers[box]:
            box.row = min(reader.row for reader in readers[box]) - 1
    rows: list[list[Box]] = [[] for _ in range(max((box.row for box in boxes), default=0) + 1)]
    for box in boxes:
        for position, source in enumerate(box.sources):
            for row in range(source.row + 1, box.row):
                rows[row].append(source := Box(sources=[source], row=row))
            box.sources[position] = source
        rows[box.row].append(box)
    return rows


def _spread(rows: list[list[Box]]) -> int:
    """Moves each box toward its neighbours, sweeping up and down. Returns the width."""
    readers = defaultdict(list)
    for row in rows:
        _pack(row, dict.fromkeys(row, 0.0))
        for box in row:
            for source in box.sources:
                readers[source].append(box)
    for _ in range(_SWEEPS):
        for row in reversed(rows):
            _pack(row, {box: fmean(each.x for each in readers[box] or [box]) for box in row})
        for row in rows:
            _pack(row, {box: fmean(each.x for each in box.sources or [box]) for box in row})
    everything = [box for row in rows for box in row]
    left = min((box.x - box.width / 2 for box in everything), default=0)
    for box in everything:
        box.x = round(box.x - left + _MARGIN)
    return round(max((box.x + box.width / 2 for box in everything), default=0)) + _MARGIN


def _pack(row: list[Box], wanted: dict[Box, float]) -> None:
    """Puts the boxes as near to where they are wanted as they can be without touching."""
    row.sort(key=wanted.__getitem__)
    for box in row:
        box.x = wanted[box]
    for left, right in pairwise(row):
        right.x = max(right.x, left.x + (left.width + right.width) / 2 + _COLUMN_GAP)
    drift = fmean(box.x - wanted[box] for box in row) if row else 0
    for box in row:
        box.x -= drift


def _stack(rows: list[list[Box]]) -> int:
    """Boxes in a row share its height, so that curves stay in the gaps between rows. Returns the whole height."""
    top = _MARGIN
    for row in rows:
        height = max((len(box.lines) for box in row), default=0) * _LINE + _PADDING
        for box in row:
            box.y, box.height = top, height
        top += height + _ROW_GAP
    return top - _ROW_GAP + _MARGIN


def _path(box: Box, position: int) -> str:
    """The edge into operand `position` of `box`. Operands enter from left to right."""
    x = round(box.x + (position - (len(box.sources) - 1) / 2) * min(28, box.width / len(box.sources)))
    y, source, steps = box.y - 2, box.sources[position], []
    while True:
        bottom = source.y + source.height
        middle = (bottom + y) / 2
        steps.append(f"C{source.x} {middle} {x} {middle - 4} {x} {y - 6}V{y}")
        if source.lines:
            return f"M{source.x} {bottom}{''.join(reversed(steps))}"
        steps.append(f"V{bottom}")
        x, y, source = round(source.x), source.y, source.sources[0]
