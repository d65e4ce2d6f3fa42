"""A FusionDefinition as a script drives it: the fuser's own frontend records, and the first mistake is kept."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from corpus.importer.limits import MAX_OPS, MAX_RANK, LimitError, Progress
from corpus.importer.tensors import Sketch, Storage
from corpus.importer.values import Builtin, Class, Instance, Unknown, UnreadableError, first_unknown, leaves
from fuser import FusionDefinition, FusionError, Options, UnsupportedError
from fuser.frontend.dialects import RENAMED_OPS, Args, Keywords, bind_op
from fuser.frontend.handles import Handle, Vector
from fuser.frontend.operators import SHORTHANDS, Operators
from fuser.frontend.recorder import Recorder
from fuser.ir import OPS, UNSUPPORTED_OPS, Arg, Const, DataType, Input, Node, Output, Program, TensorType, Value
from fuser.ir.dtypes import FROM_TORCH

_DECLARATIONS = ("define_tensor", "define_scalar", "define_constant", "define_vector", "add_input", "add_output")
_ARGUMENTS = (int, float, complex, str, range, type(None), DataType, Handle, Vector)
_REPEATED_CALLS, _MAX_CALLS = 32, 256


@dataclass(frozen=True)
class Problem:
    """Why a definition stopped. An invalid one keeps `program`, which ends with the mistake, if it can hold it."""

    status: Literal["invalid", "unsupported", "truncated"]
    note: str
    program: Program | None = None


@dataclass(frozen=True)
class Execution:
    """The arguments of one `execute`, with tensors as they were at the time."""

    line: int
    arguments: list[Any] | Unknown
    storages: dict[Storage, Storage] = field(default_factory=dict)


def execution(inputs: Any, progress: Progress) -> Execution:
    if not isinstance(inputs := progress.current(inputs), list | tuple):
        unknown = inputs if isinstance(inputs, Unknown) else Unknown(progress.line, "the inputs are not a list")
        return Execution(progress.line, unknown)
    arguments = leaves(inputs, progress)
    copies = {item: replace(item) for item in arguments if isinstance(item, Sketch)}
    arguments = [copies[item] if isinstance(item, Sketch) else item for item in arguments]
    storages = {item.storage: replace(item.storage) for item in copies}
    return Execution(progress.line, arguments, storages)


class _Recorder(Recorder):
    """Tells its definition of each step and each refusal, whether through `fd.ops` or through an operator."""

    def __init__(self, owner: "Definition") -> None:
        super().__init__()
        self._owner = owner

    def add_input(self, spec: Input) -> Any:
        if len(getattr(spec, "shape", ())) > MAX_RANK:
            raise LimitError(f"a tensor has more axes than the limit of {MAX_RANK}")
        add = partial(super().add_input, spec)
        return self._checked(self.inputs, add, lambda program: replace(program, inputs=(*program.inputs, spec)))

    def add_output(self, output: Output) -> None:
        add = partial(super().add_output, output)
        self._checked(self.outputs, add, lambda program: replace(program, outputs=(*program.outputs, output)))

    def call(self, name: str, args: Args, keywords: Keywords) -> Any:
        def with_mistake(program: Program) -> Program:
            bound = bind_op(OPS[name], args, keywords)
            converted = tuple(self._kept(bound.get(param.name, param.default)) for param in OPS[name].params)
            results = tuple(self.next_value(ahead) for ahead in range(OPS[name].results))
            with suppress(FusionError):
                pairs = zip(OPS[name].params, converted, strict=True)
                converted = tuple(self._convert(p.takes, bound[p.name]) if p.name in bound else a for p, a in pairs)
            return replace(program, nodes=(*program.nodes, Node(name, converted, results)))

        result = self._checked(self.nodes, partial(super().call, name, args, keywords), with_mistake)
        if isinstance(found := getattr(result, "type", None), TensorType) and found.rank > MAX_RANK:
            raise LimitError(f"a tensor has more axes than the limit of {MAX_RANK}")
        return result

    def _checked(self, items: list[Any], add: Callable[[], Any], with_mistake: Callable[[Program], Program]) -> Any:
        self._owner.touch()
        if len(items) >= MAX_OPS:
            raise LimitError(f"the fusion has more ops, inputs or outputs than the limit of {MAX_OPS:,}")
        try:
            return add()
        except FusionError as error:
            try:
                program = None if isinstance(error, UnsupportedError) else with_mistake(self.program())
            except FusionError:  # arguments that bind to no known form: a dialect of its own, for all we know
                raise UnsupportedError(str(error)) from None
            self._owner.refuse(error, program)
            raise

    def _kept(self, arg: object) -> Arg:
        """The IR's nearest form of an argument that the frontend refused."""
        if isinstance(arg, list | tuple | range):
            return tuple(map(self._kept, arg))
        if isinstance(arg, Handle):
            return arg.ref
        if isinstance(arg, float):
            return Const.of(arg)
        return arg if isinstance(arg, int | DataType) else None


class _Frontend(FusionDefinition):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.ops = Operators(recorder)


class Definition(Instance):
    """`true_division` is for the dialect of 2022, in which `div` did not truncate integers."""

    def __init__(self, progress: Progress, of: Class | None = None, true_division: bool = False) -> None:
        super().__init__(of)
        self._progress = progress
        self.recorder = _Recorder(self)
        self.recorder.true_division = true_division
        self._frontend = _Frontend(self.recorder)
        self.first_line = self.last_line = progress.line
        self.started = self.is_open = self.closed = False
        self.headless = False  # made of bare lines, with no `def` or `with` above them
        self.reaches_output = False  # even if it failed before
        self.function_name = ""
        self.problem: Problem | None = None
        self.executions: list[Execution] = []
        self.dropped_executions = 0
        self.unseen_call: Unknown | None = None  # why it may be run where the importer does not see it
        self.skipped_calls: dict[int, Unknown] = {}  # by line
        self._layouts: set[str] = set()
        self.options: Options | None = None
        self.examples: dict[Value, Sketch] = {}  # what `from_pytorch` was shown
        self.known_shapes: dict[Value, Any] = {}  # from `sizes=` and `original_shape=`

    def touch(self) -> None:
        """Called before each step that records."""
        if self.closed:
            raise UnreadableError("the definition has ended")
        if not self.started:
            self.started, self.first_line = True, self._progress.line
        self.last_line = max(self.last_line if self.recorder.types else 0, self._progress.line)
        if self.problem is not None:
            raise UnreadableError("the definition has already failed")

    def fail(self, unknown: Unknown) -> None:
        if self.problem is None:
            self.problem = Problem("truncated" if unknown.missing else "unsupported", str(unknown))

    def doubt(self, unknown: Unknown) -> None:
        """Code that is not followed has it. Once it has ended, that code can still run it."""
        if not self.closed:
            self.fail(unknown)
        self.attributes = dict.fromkeys(self.attributes, unknown)
        self.unseen_call = self.unseen_call or unknown

    def close(self) -> None:
        self.is_open, self.closed = False, True

    def refuse(self, error: FusionError, program: Program | None = None) -> None:
        if self.problem is None:
            status: Any = "unsupported" if isinstance(error, UnsupportedError) else "invalid"
            self.problem = Problem(status, f"line {self._progress.line}: {error}", program)

    def member(self, name: str) -> Any:
        if name in ("ops", "Ops"):
            return OpsOf(self)
        if name in _DECLARATIONS:
            return self._recording(name, getattr(self._frontend, name))
        if name == "from_pytorch":
            return Builtin(self._from_pytorch, lenient=True, owner=self)
        if self.closed and hasattr(FusionDefinition, name) and not name.startswith("_"):  # these only show or compile
            result = Unknown(self._progress.line, f"what {name} gives is known only at run time")
            return Builtin(lambda *_, **__: result, lenient=True)
        return None

    def op(self, name: str) -> Builtin:
        if RENAMED_OPS.get(name, name) in OPS or name in UNSUPPORTED_OPS or name in SHORTHANDS:
            return self._recording(name, getattr(self._frontend.ops, name))

        def unknown(*_: Any, **__: Any) -> None:
            raise UnsupportedError(f"fd.ops.{name}: expected the name of an op, got an unknown one")

        return self._recording(name, unknown)

    def execute(self, inputs: Any, options: Any) -> None:
        """A loop that times a fusion makes thousands of calls; past a few dozen, only a new layout counts."""
        call = execution(inputs, self._progress)
        layout = str([_layout(argument) for argument in call.arguments] if isinstance(call.arguments, list) else "")
        if len(self.executions) < (_REPEATED_CALLS if layout in self._layouts else _MAX_CALLS):
            self.executions.append(call)
            self._layouts.add(layout)
        else:
            self.dropped_executions += 1
        self.options = options if isinstance(options, Options) else self.options

    def _recording(self, name: str, method: Callable[..., Any]) -> Builtin:
        def record(*args: Any, **keywords: Any) -> Any:
            self.reaches_output |= name == "add_output"
            self.touch()
            try:
                self._check_arguments(name, (args, keywords))
                result = method(*args, **keywords)
            except FusionError as error:
                self.refuse(error)
                raise
            except UnreadableError as error:
                self.fail(
                    error.cause if isinstance(error.cause, Unknown) else Unknown(self._progress.line, error.cause)
                )
                raise
            except (TypeError, ValueError, ArithmeticError, LookupError) as error:
                self.fail(Unknown(self._progress.line, f"{name}: cannot read these arguments ({error})"))
                raise
            self._remember_shape(name, args, keywords, result)
            return result

        return Builtin(record, lenient=True, owner=self)

    def _check_arguments(self, name: str, arguments: Any) -> None:
        for leaf in leaves(arguments, self._progress):
            if isinstance(leaf, Unknown):
                raise UnreadableError(leaf)
            if isinstance(leaf, Handle) and leaf.recorder is not self.recorder:
                cause = f"{name} uses a value that this definition does not define"
                raise UnreadableError(Unknown(self._progress.line, cause, missing=True))
            if not isinstance(leaf, _ARGUMENTS):
                raise UnreadableError(f"{name}: expected numbers, lists, DataTypes and the definition's own values")

    def _remember_shape(self, name: str, args: Args, keywords: Keywords, result: Any) -> None:
        """Older dialects state sizes that the program does not keep. They help if the inputs are missing."""
        if name == "define_tensor" and "sizes" in keywords:
            self.known_shapes[result.ref] = keywords["sizes"]
        elif "original_shape" in keywords and args and isinstance(args[0], Handle) and isinstance(args[0].ref, Value):
            self.known_shapes[args[0].ref] = keywords["original_shape"]

    def _from_pytorch(self, tensor: Any = None, static_sizes: Any = False) -> Any:
        self.touch()
        if not isinstance(tensor, Sketch) or tensor.meta.dtype not in FROM_TORCH:
            got = tensor.meta.dtype if isinstance(tensor, Sketch) else "something else"
            cause = f"from_pytorch: expected a tensor of a dtype that the fuser supports, got {got}"
            self.fail(first_unknown(tensor, self._progress) or Unknown(self._progress.line, cause))
            raise UnreadableError(cause)
        meta = tensor.meta
        handle = self._recording("from_pytorch", self._frontend.define_tensor).function(
            sizes=tuple(meta.shape),
            strides=meta.stride(),
            dtype=FROM_TORCH[meta.dtype],
            static_sizes=static_sizes,
            is_cpu=meta.dim() == 0 and tensor.on_host,
        )
        self.examples[handle.ref] = tensor
        return handle


@dataclass(frozen=True)
class OpsOf:
    definition: Definition


def owner_of(handle: Handle) -> Definition:
    assert isinstance(handle.recorder, _Recorder)
    return handle.recorder._owner


def _layout(argument: object) -> object:
    if isinstance(argument, Sketch):
        return argument.meta.shape, argument.meta.stride(), argument.meta.storage_offset()
    return argument if isinstance(argument, int) else None
