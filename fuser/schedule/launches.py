"""Packs scheduled segments into as few launches as it can.

Independent segments share a launch by taking different blocks of its grid. A segment that reads another can share
its launch only if both are small enough to run in one block, with a barrier between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser.lower.graph import LibraryResult
from fuser.options import DeviceProfile
from fuser.schedule.kinds import Schedule, power_of_two_above
from fuser.schedule.layout import Layout
from fuser.schedule.segments import MAX_BUFFERS, MAX_SIZE, Segment
from fuser.schedule.stages import Stage

# Any schedule does about as well in blocks up to this size as in its own.
_NEUTRAL_BLOCK = 256
# How many launches a segment considers joining.
_LOOKAHEAD = 8


@dataclass(eq=False)
class Part:
    """A segment and its schedule."""

    segment: Segment
    schedule: Schedule
    one_block: int | None  # the size of a small block that could run it alone, if any
    large: bool  # whether it fills the device, so that its speed hangs on how many of its blocks fit at once

    @property
    def solitary(self) -> bool:
        return (
            bool(self.segment.first.after)
            or isinstance(self.segment.first.prim, LibraryResult)
            or self.schedule.cluster > 1
            or self.schedule.shared
            or self.schedule.fitted
        )


@dataclass(eq=False)
class Grid:
    """The blocks of one launch."""

    block: int
    strands: list[list[Part]]  # each has its own blocks, and runs its parts in turn

    @property
    def parts(self) -> list[Part]:
        return [part for strand in self.strands for part in strand]

    def take(self, part: Part, reads: set[Part]) -> bool:
        """Adds `part`, which reads those of this launch's parts, if it fits."""
        before = [strand for strand in self.strands if not reads.isdisjoint(strand)]
        strand = [*(each for earlier in before for each in earlier), part]
        if before and not all(each.one_block for each in strand):
            return False
        block = max(self.block, part.schedule.block, *(each.one_block or 0 for each in strand if before))
        if not _can_share([*self.parts, part], block):
            return False
        self.block, self.strands = block, [*(each for each in self.strands if each not in before), strand]
        return True


def _can_share(parts: list[Part], block: int) -> bool:
    large = [part.schedule for part in parts if part.large]
    return (
        not any(part.solitary for part in parts)
        and sum(part.segment.size for part in parts) <= MAX_SIZE
        and sum(part.segment.buffers for part in parts) <= MAX_BUFFERS
        and all(block <= max(schedule.block, _NEUTRAL_BLOCK) for schedule in large)
        # A kernel takes the registers of its neediest part.
        and (len(large) < 2 or len({schedule.persistent for schedule in large}) == 1)
    )


def _part(segment: Segment, schedule: Schedule, profile: DeviceProfile) -> Part:
    grid = Layout(segment, schedule).grid
    block = power_of_two_above(grid) * schedule.block
    small = block <= min(_NEUTRAL_BLOCK, profile.max_block) and not schedule.fitted
    # A taller tile is no wider, so a larger block does not always mean fewer.
    fits = small and (grid == 1 or Layout(segment, replace(schedule, block=block)).grid == 1)
    elements = segment.rows.value * max(member.columns.value for member in segment.members.values())
    large = grid > 2 * profile.multiprocessors and 8 * elements > profile.multiprocessors * profile.block_elements
    return Part(segment, schedule, block if fits else None, large)


def pack(scheduled: Sequence[tuple[Segment, Schedule]], profile: DeviceProfile) -> list[Grid]:
    """Launches in order. Each part's schedule is changed to its launch's block size."""
    launches: list[Grid] = []
    homes: dict[Stage, tuple[int, Part]] = {}
    for segment, schedule in scheduled:
        part = _part(segment, schedule, profile)
        reads = {read: homes[read] for stage in segment.members for read in stage.follows if read in homes}
        first = max((number + read.ends_launch for read, (number, _) in reads.items()), default=0)
        candidates = dict.fromkeys([first, *range(max(first, len(launches) - _LOOKAHEAD), len(launches))])
        sources = {source for _, source in reads.values()}
        for number in candidates:
            if number < len(launches) and launches[number].take(part, sources):
                break
        else:
            number = len(launches)
            launches.append(Grid(schedule.block, [[part]]))
        homes.update(dict.fromkeys(segment.members, (number, part)))
    for launch in launches:
        for part in launch.parts:
            part.schedule = replace(part.schedule, block=launch.block)
    return launches
