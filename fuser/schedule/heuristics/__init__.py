"""Picks a schedule for a segment from its sizes, its memory accesses and the device."""

from collections.abc import Mapping

from fuser.lower.graph import Prim, Scan, TorchResult
from fuser.options import DeviceProfile, Options
from fuser.schedule.accesses import find_accesses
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
    if isinstance(segment.first.prim, TorchResult):
        return Schedule("pointwise", 1, WARP)  # unused
    accesses, scans = find_accesses(segment, staged), isinstance(segment.first.prim, Scan)
    if not segment.reductions and not scans:
        return ElementwiseChooser(segment, accesses, profile, options).schedule()
    # Of the two kinds, take the one that reads more of memory in order.
    along_rows = [access for access in accesses if access.row_step == 1 and access.column_step > 1]
    along_columns = [access for access in accesses if access.column_step == 1 and access.row_step]
    kind = options.reduction or ("outer" if element_bytes(along_rows) > element_bytes(along_columns) else "inner")
    inner, outer = InnerChooser(segment, accesses, profile, options), OuterChooser(segment, accesses, profile, options)
    if scans:
        return (outer.scan() if kind == "outer" else None) or inner.scan()
    return outer.schedule(along_rows) if kind == "outer" and segment.band is None else inner.schedule()
