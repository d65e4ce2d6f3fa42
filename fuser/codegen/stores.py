"""Writes the stores of one loop: of single elements, of vectors, and atomic ones."""

from contextlib import ExitStack
from math import prod

from fuser.codegen.body import UNROLL, Body, guarded
from fuser.codegen.expressions import combiner_text
from fuser.codegen.text import C_TYPES, vector_type
from fuser.ir import DataType
from fuser.lower.access import Granules
from fuser.lower.index import Var
from fuser.lower.opcodes import Own
from fuser.lower.scalars import Compute, Scalar
from fuser.schedule.layout import Columns
from fuser.schedule.loops import Write


class Stores:
    """Its methods are called in their order, as the loops over the lanes end."""

    def __init__(self, body: Body, writes: list[Write], columns: Columns) -> None:
        self._body, self._writes, self._columns = body, writes, columns
        self._vectors: list[str] = []
        self._dealt: list[tuple[Write, Granules, str]] = []

    def in_each_lane(self) -> None:
        lane = self._columns.lane
        for store in self._writes:  # every load comes first, as a store may be to the input that it reads
            self._body.text(_before_narrowing(store.value))
        for store in self._writes:
            if store.granules:
                self._collect(store, store.granules)
            elif store.vector_at is not None and lane:
                self._fill_vector(store, self._body.text(store.vector_at), lane)
            else:
                self._store_element(store)

    def after_lanes(self) -> None:
        for line in self._vectors:
            self._body.line(line)

    def after_tile(self) -> None:
        body, lanes = self._body, self._columns.lanes
        for store, granules, name in self._dealt:
            whole = store.predicate
            for lane in lanes:
                whole = whole.for_all(lane)
            values = {place: f"{name}[{which}]" for which, place in enumerate(granules.places)}
            for number, start in enumerate(granules.starts):
                packed = ", ".join(values[number * granules.width + at] for at in range(granules.width))
                line = f"store_vector({store.buffer.name}, {body.text(start)}, packed({packed}));"
                body.line(guarded(body.text(whole), line))
            if store.predicate.variables.isdisjoint(lanes) or not whole.bounds:
                continue
            with body.branch(f"!({body.text(whole)})"), ExitStack() as loops:
                for lane in lanes:
                    loops.enter_context(body.over_lanes(lane))
                line = f"store({store.buffer.name}, {body.text(store.offset)}, {name}[{body.text(granules.which)}]);"
                body.line(guarded(body.text(store.predicate), line))

    def _condition(self, store: Write, test: str) -> str:
        if store.wanted is None:
            return test
        return self._body.text(store.wanted) + f" && {test}" * (test != "true")

    def _store_element(self, store: Write) -> None:
        body, dtype = self._body, store.buffer.dtype
        condition = self._condition(store, body.text(store.predicate))
        offset, value = body.text(store.offset), body.text(store.value)
        if store.combiner is None:
            body.features.add("store:scalar")
            body.line(guarded(condition, f"store({store.buffer.name}, {offset}, {value});"))
            return
        combiner = combiner_text(store.combiner, dtype)
        if store.merges:
            body.features.add("store:merged-in-warp")
            name = body.fresh_name("y")
            body.line(f"{C_TYPES[dtype]} {name} = {value};")
            condition, value = f"merge_in_warp<Index>({condition}, {offset}, {name}, {combiner})", name
        native = store.combiner == "add" and dtype.itemsize >= 4
        body.features.add("store:atomic" if native else "store:compare-and-swap")
        arguments = f"{store.buffer.name}, {offset}, {value}"
        swapped = f"combine_at<{str(store.combiner == 'mul').lower()}>({arguments}, {combiner});"
        body.line(guarded(condition, f"add_at({arguments});" if native else swapped))

    def _fill_vector(self, store: Write, offset: str, lane: Var) -> None:
        body, buffer = self._body, store.buffer
        body.features.add("store:atomic-vector" if store.combiner else "store:vector")
        name, guard = body.fresh_name("y"), self._condition(store, body.text(store.predicate))
        value = _before_narrowing(store.value)
        body.line(f"{vector_type(value.dtype, lane.high + 1)} {name};", depth=-2)
        body.line(f"set_lane({name}, lane, {body.text(value)});")
        if value is not store.value:
            name = f"narrowed<{C_TYPES[buffer.dtype]}>({name})"
        whole = body.text(store.predicate.for_all(lane) if lane in store.predicate.variables else store.predicate)
        one, every = ("add_at", "add_vector") if store.combiner else ("store", "store_vector")
        self._vectors.append(guarded(self._condition(store, whole), f"{every}({buffer.name}, {offset}, {name});"))
        if lane in store.predicate.variables and whole != "true":
            body.features.add("store:part-of-vector")
            each = guarded(guard, f"{one}({buffer.name}, {offset} + lane, lane_of({name}, lane));")
            self._vectors += [
                "else {",
                f"  {UNROLL}",
                f"  for (Index lane = 0; lane < {lane.high + 1}; ++lane) {each}",
                "}",
            ]

    def _collect(self, store: Write, granules: Granules) -> None:
        body, lanes = self._body, self._columns.lanes
        body.features.add("store:dealt-to-vectors")
        name, count = body.fresh_name("y"), prod(lane.high + 1 for lane in lanes)
        body.line(f"{C_TYPES[store.buffer.dtype]} {name}[{count}];", depth=-1 - len(lanes))
        body.line(f"{name}[{body.text(granules.which)}] = {body.text(store.value)};")
        self._dealt.append((store, granules, name))


def _before_narrowing(value: Scalar) -> Scalar:
    """The Float that `value` rounds to 16 bits, if it does; a whole vector of those is rounded faster."""
    if isinstance(value, Compute) and value.op is Own.CAST and value.dtype in (DataType.Half, DataType.BFloat16):
        (source,) = value.uses
        if isinstance(source, Scalar) and source.dtype is DataType.Float:
            return source
    return value
