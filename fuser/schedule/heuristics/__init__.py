"""Picks a schedule for a segment from its sizes, its memory accesses and the device."""

from collections.abc import Mapping
from dataclasses import replace

from fuser.lower.graph import LibraryResult, Prim, Scan
from fuser.options import DeviceProfile, Options
from fuser.schedule.accesses import find_accesses
from fuser.schedule.code_size import most_unrolled
from fuser.schedule.heuristics.chooser import element_bytes
from fuser.schedule.heuristics.elementwise import ElementwiseChooser
from fuser.schedule.heuristics.inner import InnerChooser
from fuser.schedule.heuristics.outer import OuterChooser
from fuser.schedule.kinds import WARP, Schedule
from fuser.schedule.segments import Segment
from fuser.schedule.stages import Stage


def choose_schedule(
    segment: Segment, staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
) -> Schedule:
    if isinstance(segment.first.prim, LibraryResult):
        return Schedule("pointwise", 1, WARP)  # unused
    accesses, scalars = find_accesses(segment, staged)
    unrolled, scans = most_unrolled(scalars), isinstance(segment.first.prim, Scan)
    known = (segment, accesses, unrolled, profile, options)
    if not segment.reductions and not scans:
        return ElementwiseChooser(*known).schedule()
    # Of the two kinds, take the one that reads more of memory in order.
    along_rows = [access for access in accesses if access.row_step == 1 and access.column_step > 1]
    along_columns = [access for access in accesses if access.column_step == 1 and access.row_step]
    kind = options.reduction or ("outer" if element_bytes(along_rows) > element_bytes(along_columns) else "inner")
    inner, outer = InnerChooser(*known), OuterChooser(*known)
    if scans:
        schedule = (outer.scan() if kind == "outer" else None) or inner.scan()
    else:
        schedule = outer.schedule(along_rows) if kind == "outer" and segment.band is None else inner.schedule()
    return replace(schedule, unroll=min(8 if schedule.kind == "outer" else 4, unrolled // schedule.vector))
