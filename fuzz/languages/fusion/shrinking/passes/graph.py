"""Passes that take calls, outputs, ops and inputs away."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from corpus.case import ScalarRecipe, TensorRecipe, Values
from corpus.layouts import dense_strides
from fuser.ir import Input, Node, Output, Program, ScalarInput, ScalarType, TensorInput, TensorType, Value
from fuser.ir.dtypes import convert
from fuser.ir.layout import row_major
from fuzz.languages.edits import Edit
from fuzz.languages.fusion.shrinking.draft import Draft, used_values
from fuzz.languages.fusion.shrinking.passes.blocks import Block, blocks
from fuzz.languages.fusion.shrinking.sampling import constant, guessed
from fuzz.languages.fusion.shrinking.subject import Subject

# Up to this many ops, it is worth checking edits that are seldom valid, and spending attempts on long shots.
_FEW_OPS = 16


def drop_calls(subject: Subject) -> Iterator[Edit]:
    """Keeps one call, or drops one."""
    count = len(subject.draft.calls)
    if count > 1:
        yield from (Edit(keep_calls, (number,), count) for number in range(count))
        yield from (Edit(keep_calls, (*range(number), *range(number + 1, count)), count) for number in range(count))


def keep_calls(subject: Subject, kept: tuple[int, ...], _count: int) -> Draft:
    """`_count` tells this edit from one made before a call was dropped, when the numbers meant other calls."""
    draft = subject.draft
    twins = frozenset((kept.index(call), name, earlier) for call, name, earlier in draft.twins if call in kept)
    return replace(draft, calls=tuple(draft.calls[number] for number in kept), twins=twins)


def drop_unused(subject: Subject) -> Iterator[Edit]:
    """Drops the ops and inputs that no output needs. Even that is an attempt: a target may trip over them."""
    yield Edit(_prune)
    used = used_values(subject.draft.program)
    yield from (Edit(_drop_inputs, block) for block in blocks(s.value for s in subject.inputs if s.value not in used))


def _prune(subject: Subject) -> Draft:
    program = subject.draft.program.pruned()
    used = used_values(program)
    return replace(subject.draft, program=replace(program, inputs=tuple(s for s in program.inputs if s.value in used)))


def _drop_inputs(subject: Subject, block: Block) -> Draft:
    program, used = subject.draft.program, used_values(subject.draft.program)
    inputs = tuple(spec for spec in program.inputs if spec.value in used or spec.value not in block)
    return replace(subject.draft, program=replace(program, inputs=inputs))


def drop_outputs(subject: Subject) -> Iterator[Edit]:
    """Drops outputs, with the ops that only they need; then repeats of one, aliases and requested stride orders."""
    outputs = subject.draft.program.outputs
    if len(outputs) > 1:
        yield from (Edit(_drop_outputs, block) for block in blocks(output.value for output in outputs))
    for output in outputs:
        yield Edit(_replace_output, output, None)
        if output != Output(output.value):
            yield Edit(_replace_output, output, Output(output.value))


def _drop_outputs(subject: Subject, block: Block) -> Draft | None:
    return _with_outputs(subject, [output for output in subject.draft.program.outputs if output.value not in block])


def _replace_output(subject: Subject, old: Output, new: Output | None) -> Draft | None:
    outputs = list(subject.draft.program.outputs)
    position = outputs.index(old)
    outputs[position : position + 1] = [] if new is None else [new]
    return _with_outputs(subject, outputs)


def _with_outputs(subject: Subject, outputs: Sequence[Output]) -> Draft | None:
    if not outputs:
        return None
    return subject.draft.with_program(replace(subject.draft.program, outputs=tuple(outputs)).pruned())


def cut_ops(subject: Subject) -> Iterator[Edit]:
    """Cuts out runs of ops. What they gave the rest becomes inputs, and what only they read becomes outputs."""
    yield from (Edit(_cut, block, None) for block in blocks(_names(subject.nodes)))


def cut_to_constants(subject: Subject) -> Iterator[Edit]:
    """Cuts out one op for an input filled with one telling value of its result: NaN, an infinity, 0, an extreme."""
    if len(subject.nodes) <= _FEW_OPS:
        read = {value for node in subject.nodes for value in node.operands}
        for name in _names(subject.nodes):
            if name in read and (sample := subject.samples[0].get(name)):
                yield from (Edit(_cut, Block.of(name), choice) for choice in range(len(sample.landmarks())))


def cutting(positions: frozenset[int]) -> Edit:
    return Edit(_cut_at, positions)


def _cut_at(subject: Subject, positions: frozenset[int]) -> Draft | None:
    return _cut(subject, set(_names(subject.nodes[at] for at in positions)), None)


def _names(nodes: Iterable[Node]) -> list[Value]:
    return [node.results[0] for node in nodes]


def _cut(subject: Subject, block: Block | set[Value], landmark: int | None) -> Draft | None:
    draft, program = subject.draft, subject.draft.program
    kept = [node for node in program.nodes if node.results[0] not in block]
    removed = [node for node in program.nodes if node.results[0] in block]
    gone = {value for node in removed for value in node.results}
    read = {value for node in kept for value in node.operands}
    outputs = [output for output in program.outputs if output.value not in gone]
    orphans = {value for node in removed for value in node.operands} - read - {output.value for output in outputs}
    outputs += [
        Output(value) for node in kept for value in node.results if value in orphans and subject.is_tensor(value)
    ]

    inputs, calls = list(program.inputs), [dict(arguments) for arguments in draft.calls]
    for name in gone & read:
        spec = _declare(subject, name)
        inputs.append(spec)
        for number, arguments in enumerate(calls):
            arguments[name] = _recipe(subject, spec, number, landmark)
    inputs.sort(key=lambda spec: spec.value.id)
    if not outputs:
        outputs = [Output(spec.value) for spec in inputs if isinstance(spec, TensorInput) and not spec.is_cpu][:1]
    if not outputs:
        return None
    return replace(draft, calls=tuple(calls)).with_program(Program(tuple(inputs), tuple(kept), tuple(outputs)))


def _declare(subject: Subject, name: Value) -> Input:
    """An input of the type that `name` has: as symbolic, and with the same broadcast axes."""
    declared = subject.declared[name]
    if isinstance(declared, ScalarType):
        return ScalarInput(name, declared.dtype)
    in_calls = [found for types in subject.types if isinstance(found := types[name], TensorType)]
    shape, flags = [], []
    for dim, size in enumerate(declared.shape):
        axes = [found.axes[dim] for found in in_calls]
        shape.append(1 if all(axis.stretches for axis in axes) else size)
        flags.append(None if shape[-1] == 1 or all(axis.broadcast for axis in axes) else True)
    return TensorInput(name, tuple(shape), tuple(flags), declared.dtype, row_major(declared.rank))


def _recipe(subject: Subject, spec: Input, call: int, landmark: int | None) -> TensorRecipe | ScalarRecipe:
    found = subject.types[call][spec.value]
    if isinstance(found, ScalarType):
        return ScalarRecipe(convert(1, found.dtype) if found.value is None else found.value)
    assert isinstance(spec, TensorInput)
    expanded = [dim for dim, flag in enumerate(spec.contiguity) if flag is None]
    strides = dense_strides(found.shape, spec.stride_order, expanded)
    values = _values(subject, spec, call, landmark)
    return TensorRecipe(dtype=found.dtype, shape=found.shape, strides=strides, values=values)


def _values(subject: Subject, spec: TensorInput, call: int, landmark: int | None) -> Values:
    sample = subject.samples[call].get(spec.value)
    if sample is None:
        return guessed(spec.dtype, spec.value.id)
    if landmark is None:
        return sample.fitted(spec.value.id)
    landmarks = sample.landmarks()
    return constant(landmarks[min(landmark, len(landmarks) - 1)])


def bypass_ops(subject: Subject) -> Iterator[Edit]:
    """Lets an op's consumers read one of its operands instead."""
    types = subject.declared
    alike = [node for node in subject.nodes if _stand_in(subject, node)]
    yield from (Edit(_bypass_block, block) for block in blocks(_names(alike)) if block.level)
    for node in subject.nodes:
        result = node.results[0]
        for operand in node.operands:
            hopeful = len(subject.nodes) <= _FEW_OPS and subject.is_tensor(operand) == subject.is_tensor(result)
            if hopeful or types[operand] == types[result]:
                yield Edit(_bypass, result, operand)


def _stand_in(subject: Subject, node: Node) -> Value | None:
    wanted = subject.declared[node.results[0]]
    return next((operand for operand in node.operands if subject.declared[operand] == wanted), None)


def _bypass_block(subject: Subject, block: Block) -> Draft:
    pairs = ((node.results[0], _stand_in(subject, node)) for node in subject.nodes if node.results[0] in block)
    return _rewired(subject, {result: operand for result, operand in pairs if operand is not None})


def _bypass(subject: Subject, result: Value, operand: Value) -> Draft:
    return _rewired(subject, {result: operand})


def _rewired(subject: Subject, stand_ins: dict[Value, Value]) -> Draft:
    program = subject.draft.program
    names: dict[Value, Value] = {}
    nodes = []
    for node in program.nodes:
        if operand := stand_ins.get(node.results[0]):
            names.update(dict.fromkeys(node.results, names.get(operand, operand)))
        else:
            nodes.append(node.with_operands(lambda value: names.get(value, value)))
    outputs = tuple(replace(output, value=names.get(output.value, output.value)) for output in program.outputs)
    return subject.draft.with_program(Program(program.inputs, tuple(nodes), outputs).pruned())
