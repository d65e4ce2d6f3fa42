"""Second thoughts on a segment whose threads would touch far more cache lines than its bytes fill.

Segmentation and the heuristics go by rules, which suit memory that lies in one or two orders. Where they end in waste,
estimates choose instead: among the segment's other schedules, and between joining its stages and keeping them apart.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from fuser import tuning
from fuser.lower.graph import Prim
from fuser.options import DeviceProfile, Options
from fuser.schedule.heuristics import candidates
from fuser.schedule.kinds import Schedule
from fuser.schedule.loops import Loops
from fuser.schedule.members import Segment
from fuser.schedule.placements import on_its_own
from fuser.schedule.segments import segment
from fuser.schedule.stages import Stage
from fuser.schedule.traffic import traffic_of


class _Verdict(NamedTuple):
    """A segment that is not reviewed, or a library call, counts for nothing."""

    schedule: Schedule | None = None
    cost: float = 0
    is_wasteful: bool = False  # under the heuristics' own schedule
    is_overruled: bool = False


class Review:
    def __init__(
        self, stages: Sequence[Stage], staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
    ) -> None:
        self.features: set[str] = set()
        self._stages, self._staged, self._profile, self._options = stages, staged, profile, options
        self._verdicts: dict[Segment, _Verdict] = {}
        self._effort_left = tuning.REVIEW_EFFORT
        self._readers: defaultdict[Stage, list[Stage]] = defaultdict(list)
        for stage in stages:
            for read in stage.reads:
                self._readers[read].append(stage)

    def regrouped(self, segments: list[Segment]) -> list[Segment]:
        """Those segments, or others in which the stages of the wasteful ones are joined only in ways that pay."""
        by_size = sorted(segments, key=lambda each: -each.largest)  # for when the effort runs out
        wasteful = [each for each in by_size if self._verdict(each).is_wasteful]
        doubted = {stage for each in wasteful if len(each.members) > 1 for stage in each.members}
        if not doubted or self._effort_left <= 0:
            return segments

        def pays(host: Segment, stage: Stage, joined: Segment) -> bool:
            if stage not in doubted or not self._profile.is_large(stage.count) or self._effort_left <= 0:
                return True
            self._effort_left -= joined.size
            return self._cost(host, on_its_own(stage)) >= tuning.CLEARLY_CHEAPER * self._cost(joined)

        others = segment(self._stages, self._staged, self._profile, pays)
        if self._cost(*others) >= self._cost(*segments):
            return segments
        self.features.add("review:regrouped")
        return others

    def ranked(self, segment: Segment) -> Iterator[Schedule]:
        """Its candidate schedules, the best first."""
        usual = candidates(segment, self._staged, self._profile, self._options)
        best, _, _, is_overruled = self._verdict(segment)
        if is_overruled:
            self.features.add("review:schedule")
        return usual if best is None else chain([best], (each for each in usual if each != best))

    def _cost(self, *segments: Segment) -> float:
        return sum(self._verdict(each).cost for each in segments)

    def _verdict(self, segment: Segment) -> _Verdict:
        if segment not in self._verdicts:
            self._verdicts[segment] = self._judge(segment)
        return self._verdicts[segment]

    def _is_reviewed(self, segment: Segment) -> bool:
        # A size that changes gets a new plan each time, which must be quick, and should not need a new kernel.
        is_fixed = segment.rows.is_constant and all(each.columns.is_constant for each in segment.members.values())
        return is_fixed and self._profile.is_large(segment.largest) and not self._options.forces_a_kind

    def _judge(self, segment: Segment) -> _Verdict:
        schedules, members = candidates(segment, self._staged, self._profile, self._options), segment.members
        if not self._is_reviewed(segment) or (first := next(schedules, None)) is None:
            return _Verdict()
        wanted = {stage.buffer for stage in members if any(each not in members for each in self._readers[stage])}

        def loops(schedule: Schedule) -> Loops:
            return Loops(segment, schedule, self._staged, wanted, self._profile.shared_bytes)

        usual, costs = traffic_of(loops(first), self._profile), {}
        while usual.is_wasteful and self._effort_left > 0 and (rival := next(schedules, None)):
            costs[rival] = traffic_of(made := loops(rival), self._profile).total
            self._effort_left -= made.size
        best = min(costs, key=costs.__getitem__, default=None)
        if best is not None and costs[best] < tuning.CLEARLY_CHEAPER * usual.total:
            return _Verdict(best, costs[best], is_wasteful=True, is_overruled=True)
        return _Verdict(first, usual.total, usual.is_wasteful)
