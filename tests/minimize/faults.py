"""Made-up faults, judged in this process, and a driver that holds the minimizer to its promises on every attempt."""

from corpus.case import Case, ScalarRecipe, TensorRecipe, Values
from corpus.layouts import dense_strides
from corpus.recipes import make_inputs
from fuser import DataType, FusionDefinition
from fuser.ir import OPS, Family, Node, Output, Program, ScalarInput, TensorType, Value, verify
from fuser.ir.arguments import argument_types
from fuzz.minimize import minimize
from oracles.failures import Failure
from oracles.reference import evaluate

PLANTED = Failure("internal-assert", "the planted fault")
SECOND = Failure("internal-assert", "the second fault")


def edges(program):
    """(producer, consumer) for each op that reads another's result, in program order."""
    makers = {result: node.op for node in program.nodes for result in node.results}
    return [(makers[operand], node.op) for node in program.nodes for operand in node.operands if operand in makers]


def on_pattern(producer, consumer):
    return lambda case: PLANTED if (producer, consumer) in edges(case.program) else None


def when(condition, failure=PLANTED):
    return lambda case: failure if condition(case) else None


def ops(case):
    return [node.op for node in case.program.nodes]


def tensors(case):
    return [recipe for call in case.calls for recipe in call if isinstance(recipe, TensorRecipe)]


def call_types(case, call=0):
    return verify(case.program, argument_types(case.program, make_inputs(case.calls[call], "cpu", case.program)))


def operand_shapes(case, op, position=0):
    types = call_types(case)
    return [types[node.operands[position]].shape for node in case.program.nodes if node.op == op]


def computed(case, values, call=0):
    """What the reference puts in these tensors."""
    program = Program(case.program.inputs, case.program.nodes, tuple(map(Output, values)))
    return evaluate(program, make_inputs(case.calls[call], "cpu", program))


def operand_values(case, op):
    types = call_types(case)
    first = [node.operands[0] for node in case.program.nodes if node.op == op and node.operands]
    return computed(case, [value for value in first if isinstance(types[value], TensorType)])


def assert_valid(case):
    """Checks on real tensors what the minimizer checks on recipes."""
    verify(case.program)
    gathers = [node for node in case.program.nodes if OPS[node.op].family is Family.GATHER]
    for number, call in enumerate(case.calls):
        types = call_types(case, number)
        for node, index in zip(gathers, computed(case, [node.args[1] for node in gathers], number), strict=True):
            assert ((index >= 0) & (index < types[node.args[0]].shape[node.args[2]])).all()
        inputs = make_inputs(call, "cpu", case.program)
        for spec, tensor in zip(case.program.inputs, inputs, strict=True):
            if any(output.alias == spec.value for output in case.program.outputs):
                tensor.copy_(tensor.clone())  # torch refuses to write a tensor that overlaps itself


def shrink(case, judge, **keywords):
    """Minimizes, and checks that every candidate is valid and that only the first and the last case are rerun."""
    seen = []

    def run_batch(cases):
        for candidate in cases:
            assert_valid(candidate)
        seen.extend(map(repr, cases))
        return [judge(candidate) for candidate in cases]

    result = minimize(case, judge(case), run_batch, **keywords)
    candidates = [text for text in seen if text not in (repr(case), repr(result.case))]
    assert len(candidates) == len(set(candidates))
    assert result.attempts == len(seen)
    assert judge(result.case).symptom == judge(case).symptom
    return result


def recipe(shape, dtype=DataType.Float, strides=None, offset=0, **values):
    strides = dense_strides(shape, range(len(shape))[::-1]) if strides is None else strides
    values = Values(**({"kind": "normal"} | values))
    return TensorRecipe(dtype=dtype, shape=tuple(shape), strides=tuple(strides), offset=offset, values=values)


def build(body, *recipes, static=True, more_calls=(), options=None):
    """A case whose outputs are `body(fd.ops, *inputs)`."""
    with FusionDefinition() as fd:
        inputs = [
            fd.define_scalar(dtype=DataType.Int if isinstance(each.value, int) else DataType.Double)
            if isinstance(each, ScalarRecipe)
            else fd.define_tensor(sizes=each.shape, strides=each.strides, dtype=each.dtype, static_sizes=static)
            for each in recipes
        ]
        outputs = body(fd.ops, *inputs)
        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            fd.add_output(output)
    return Case(fd.program, (recipes, *more_calls), options)


def batched(judge):
    return lambda cases: [judge(case) for case in cases]


def long_chain(length):
    start = build(lambda ops, x: x, recipe([64]))
    names = ["erf" if number == length // 3 else "neg" for number in range(length)]
    nodes = tuple(Node(op, (Value(number),), (Value(number + 1),)) for number, op in enumerate(names))
    return Case(Program(start.program.inputs, nodes, (Output(Value(length)),)), start.calls)


def has_scalar_input(case):
    return any(isinstance(spec, ScalarInput) for spec in case.program.inputs)
