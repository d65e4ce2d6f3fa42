"""The steps of a plan that torch carries out."""

from collections.abc import Mapping
from dataclasses import dataclass

from fuser.lower.graph import Buffer, LibraryCall, LibraryResult, Prim, Source
from fuser.lower.index import ZERO
from fuser.lower.views import Strided, strided_view
from fuser.schedule.segments import Segment
from fuser.schedule.stages import Stage


@dataclass(frozen=True)
class LibraryStep:
    call: LibraryCall
    operands: tuple[Strided, ...]
    results: Mapping[int, Buffer]  # by number, those that are needed

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(operand.buffer for operand in self.operands)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(self.results.values())


def library_step(segment: Segment, staged: Mapping[Prim, Stage]) -> LibraryStep:
    prims = {stage.prim: stage.buffer for stage in segment.members if isinstance(stage.prim, LibraryResult)}
    first = next(iter(prims))

    def in_memory(prim: Prim) -> Strided:
        if not prim.count:
            empty = Buffer("empty", prim.dtype, prim.shape, (ZERO,) * len(prim.shape))
            return Strided(empty, empty.sizes, (0,) * len(prim.shape))
        view = strided_view(prim, lambda base: base.buffer if isinstance(base, Source) else staged[base].buffer)
        assert view is not None, "an operand of a torch call is not in memory"
        return view

    return LibraryStep(
        first.call, tuple(map(in_memory, first.operands)), {prim.number: buffer for prim, buffer in prims.items()}
    )
