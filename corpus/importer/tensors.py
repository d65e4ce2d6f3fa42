"""The tensors that a script builds, as layouts and distributions. Views are worked out on torch's meta device."""

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from corpus.case import Values
from corpus.importer.limits import MAX_RANK, MAX_TENSOR_BYTES, LimitError, Progress
from corpus.importer.values import Builtin, Unknown, UnreadableError
from fuser.ir import Number

DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
MEMORY_FORMATS = {name: value for name, value in vars(torch).items() if isinstance(value, torch.memory_format)}

_VIEWS = frozenset(
    """as_strided broadcast_to contiguous clone detach diagonal expand flatten movedim narrow permute reshape select
    squeeze swapaxes t transpose unflatten unfold unsqueeze view""".split()  # noqa: SIM905
)
_QUERIES = frozenset({"size", "stride", "dim", "numel", "storage_offset", "is_contiguous", "element_size"})
_CASTS = {name: DTYPES[name] for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")}
_PLAIN_ARGUMENTS = (int, slice, type(None), type(...), torch.memory_format)
_COUNTABLE = 2**59  # elements; torch cannot count the bytes of more. Smaller ones are held to the limit in their calls.

NORMAL = Values(kind="normal", low=0.0, high=1.0)
_UNIT = Values(kind="uniform", low=0.0, high=1.0)


@dataclass(eq=False)
class Storage:
    """`seeded` values came with their seed, from a script of ours. `caveat` says what the values leave out."""

    values: Values
    caveat: str = ""
    seeded: bool = False


@dataclass(eq=False)
class Sketch:
    meta: torch.Tensor
    storage: Storage
    on_host: bool
    in_part: bool = False  # whether it is a view that leaves out elements of another


class Defaults:
    """What a script has set with `torch.set_default_dtype` and `torch.set_default_device`."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._dtype = torch.float32
        self._device: Any = None

    def set_dtype(self, dtype: Any) -> None:
        self._dtype = _dtype(dtype, torch.float32)

    def set_device(self, device: Any) -> None:
        self._device = device

    def make(self, factory: Callable[..., Sketch], /, *args: Any, **options: Any) -> Sketch:
        options = {"device": self._device} | options
        sketch = factory(*args, **options)
        typed = options.get("dtype") is not None or any(isinstance(arg, torch.dtype) for arg in args)
        dtype = self._dtype if (current := self._progress.current(self)) is self else current
        if typed or sketch.meta.dtype is not torch.float32 or dtype is torch.float32:
            return sketch
        return factory(*args, **options | {"dtype": dtype})


def _plain(arguments: Any) -> Any:
    """Only integers and the like ever reach torch."""
    if isinstance(arguments, dict):
        return {key: _plain(item) for key, item in arguments.items()}
    if isinstance(arguments, list | tuple | range):
        if len(arguments) > 2 * MAX_RANK:
            raise UnreadableError(f"a tensor has more axes than the limit of {MAX_RANK}")
        return tuple(map(_plain, arguments))
    if isinstance(arguments, slice):
        return slice(*_plain((arguments.start, arguments.stop, arguments.step)))
    if isinstance(arguments, bool) or not isinstance(arguments, _PLAIN_ARGUMENTS):
        raise UnreadableError(
            arguments if isinstance(arguments, Unknown) else "expected integers for a tensor's layout"
        )
    return arguments


def _number(value: Any) -> Number:
    if not isinstance(value, int | float):
        raise UnreadableError(value if isinstance(value, Unknown) else "expected a number for a tensor's values")
    return value


def _dtype(dtype: Any, default: torch.dtype) -> torch.dtype:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise UnreadableError(dtype if isinstance(dtype, Unknown) else "expected one of torch's dtypes")
    return dtype or default


def _natural_dtype(numbers: Sequence[Number]) -> torch.dtype:
    if not numbers or any(isinstance(number, float) for number in numbers):
        return torch.float32
    return torch.bool if all(isinstance(number, bool) for number in numbers) else torch.int64


def _new(sizes: Any, values: Values, default: torch.dtype = torch.float32, /, **options: Any) -> Sketch:
    sizes = options.get("size", sizes)
    shape = _plain(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes)
    if math.prod(shape) >= _COUNTABLE:
        raise LimitError(f"a tensor takes more than the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    layout = _plain(options.get("memory_format"))
    meta = torch.empty(shape, dtype=_dtype(options.get("dtype"), default), device="meta", memory_format=layout)
    return Sketch(meta, Storage(values), options.get("device") in (None, "cpu"))


def _filled(values: Values) -> Callable[..., Sketch]:
    return lambda *sizes, **options: _new(sizes, values, **options)


def _like(values: Values) -> Callable[..., Sketch]:
    def make(like: Any, fill_value: Any = None, **options: Any) -> Sketch:
        copy = _to(_sketch(like), **options | {"copy": True})
        return replace(copy, storage=Storage(values if fill_value is None else _constant(fill_value)))

    return make


def _randint_like(like: Any, low: Any = 0, high: Any = None, **options: Any) -> Sketch:
    return _like(_integers(0, low) if high is None else _integers(low, high))(like, **options)


def _sketch(value: Any) -> Sketch:
    if not isinstance(value, Sketch):
        raise UnreadableError(value if isinstance(value, Unknown) else "expected a tensor")
    return value


def _constant(value: Any) -> Values:
    return Values(kind="constant", low=_number(value), high=_number(value))


def _integers(low: Any, high: Any) -> Values:
    return Values(kind="integers", low=math.ceil(_number(low)), high=math.ceil(_number(high)) - 1)


def _randint(*args: Any, low: Any = 0, high: Any = None, size: Any = None, **options: Any) -> Sketch:
    bounds = list(args)
    size = bounds.pop() if size is None else size
    high = bounds.pop() if high is None else high
    return _new([size], _integers(bounds.pop() if bounds else low, high), torch.int64, **options)


def _full(size: Any, fill_value: Any, **options: Any) -> Sketch:
    return _new([size], _constant(fill_value), _natural_dtype([fill_value]), **options)


def _arange(start: Any, end: Any = None, step: Any = 1, **options: Any) -> Sketch:
    start, end, step = map(_number, (0, start, step) if end is None else (start, end, step))
    count = math.ceil((end - start) / step)
    last = start + max(count - 1, 0) * step
    sketch = _new([count], NORMAL, _natural_dtype([start, end, step]), **options)
    counts = step == 1 and start == int(start)
    sketch.storage = (
        Storage(Values(kind="arange", low=int(start), high=int(last))) if counts else _like_these([start, last])
    )
    return sketch


def _randperm(n: Any, **options: Any) -> Sketch:
    sketch = _arange(n, **options)
    sketch.storage.caveat = "the permutation is the identity"
    return sketch


def _like_these(numbers: Sequence[Number]) -> Storage:
    """An entry holds a recipe, not data: the nearest one to these numbers."""
    if len(set(map(repr, numbers))) <= 1:
        return Storage(_constant(numbers[0] if numbers else 0))
    finite = [number for number in numbers if math.isfinite(number)]
    low, high = min(finite, default=0), max(finite, default=0)
    whole = all(number == int(number) and abs(number) < 2**63 for number in finite)
    if (
        whole
        and high - low < len(numbers)
        and all(number == low + at % (high - low + 1) for at, number in enumerate(numbers))
    ):
        return Storage(Values(kind="arange", low=int(low), high=int(high)))
    special = 1 - len(finite) / len(numbers)
    values = Values(kind="integers" if whole else "uniform", low=low, high=high, special=special)
    return Storage(values, f"its listed values are replaced by random ones from {low} to {high}")


def _tensor(data: Any, dtype: Any = None, **options: Any) -> Sketch:
    shape, level = [], [data]
    while level and all(isinstance(item, list | tuple | range) and len(item) == len(level[0]) for item in level):
        shape.append(len(level[0]))
        level = [inner for item in level for inner in item]
    numbers = list(map(_number, level))
    sketch = _new([shape], NORMAL, _natural_dtype(numbers), dtype=dtype, **options)
    sketch.storage = _like_these(numbers)
    return sketch


def _make_tensor(*sizes: Any, low: Any = None, high: Any = None, **options: Any) -> Sketch:
    dtype = _dtype(options.get("dtype"), torch.float32)
    if dtype.is_floating_point or dtype.is_complex:
        values = Values(
            kind="uniform", low=_number(-9.0 if low is None else low), high=_number(9.0 if high is None else high)
        )
    elif dtype is torch.bool:
        values = _integers(0, 2)
    else:
        values = _integers(-9 * dtype.is_signed if low is None else low, 10 if high is None else high)
    sketch = _new([options["shape"]] if "shape" in options else sizes, values, **options)
    if options.get("noncontiguous") is True and sketch.meta.numel() > 1:
        sketch.meta = _strided(sketch.meta.shape, [2 * stride for stride in sketch.meta.stride()], 0, dtype)
    return sketch


def _strided(shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> torch.Tensor:
    shape, strides, offset = _plain((shape, strides, offset))
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(span, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _empty_strided(size: Any, stride: Any, dtype: Any = None, device: Any = None, **_: Any) -> Sketch:
    return Sketch(_strided(size, stride, 0, _dtype(dtype, torch.float32)), Storage(NORMAL), device in (None, "cpu"))


def seeded_tensor(
    shape: Any, strides: Any, dtype: Any, kind: Any, low: Any, high: Any, seed: Any, **options: Any
) -> Sketch:
    """Stands in for the function of this name in the scripts that `fusefuzz show` prints."""
    special = float(_number(options.get("special", 0.0)))
    values = Values(kind=kind, low=_number(low), high=_number(high), seed=_plain(seed), special=special)
    meta = _strided(shape, strides, options.get("offset", 0), _dtype(dtype, torch.float32))
    return Sketch(meta, Storage(values, seeded=True), options.get("device") == "cpu")


def _view(name: str, sketch: Any, /, *args: Any, **keywords: Any) -> Sketch:
    before = _sketch(sketch).meta
    args, keywords = _plain(args), _plain(keywords)
    if name == "as_strided":  # printed repros get the length of the storage wrong at times
        bound = dict(zip(("size", "stride", "storage_offset"), args, strict=False)) | keywords
        offset = bound.get("storage_offset")
        meta = _strided(
            bound["size"], bound["stride"], before.storage_offset() if offset is None else offset, before.dtype
        )
        if meta.numel() and meta.untyped_storage().size() > before.untyped_storage().size():
            sketch.storage.caveat = "its storage was too short for its strides, and is lengthened"
    else:
        meta = getattr(before, name)(*args, **keywords)
    if meta.dim() > MAX_RANK:
        raise UnreadableError(f"a tensor has more axes than the limit of {MAX_RANK}")
    if meta is before:
        return _sketch(sketch)
    is_copy = name in ("clone", "contiguous") or (name in ("reshape", "flatten") and meta._base is None)
    if is_copy:
        return Sketch(meta, _copied(sketch), sketch.on_host)
    return Sketch(meta, sketch.storage, sketch.on_host, sketch.in_part or meta.numel() < before.numel())


def _copied(sketch: Sketch) -> Storage:
    reordered = sketch.storage.values.kind == "arange" and (
        not sketch.meta.is_contiguous() or sketch.meta.storage_offset()
    )
    return replace(sketch.storage, caveat="its values count in another order") if reordered else replace(sketch.storage)


def _to(sketch: Sketch, /, *args: Any, **options: Any) -> Sketch:
    dtype = _dtype(next((arg for arg in args if isinstance(arg, torch.dtype)), options.get("dtype")), sketch.meta.dtype)
    device = next((arg for arg in args if not isinstance(arg, torch.dtype)), options.get("device"))
    if isinstance(device, Unknown | Sketch) and "device" not in options and len(args) == 1:
        raise UnreadableError(device if isinstance(device, Unknown) else "expected a dtype or a device")
    on_host = sketch.on_host if device is None else device == "cpu"
    layout = _plain(options.get("memory_format", torch.preserve_format))
    # Moving to another device copies, as far as the layout goes.
    meta = sketch.meta.to(dtype, memory_format=layout, copy=on_host != sketch.on_host or options.get("copy") is True)
    if meta is sketch.meta:
        return sketch
    return Sketch(meta, _copied(sketch) if dtype is sketch.meta.dtype else _as_held(sketch), on_host)


def _as_held(sketch: Sketch) -> Storage:
    """A recipe's numbers are rounded to its tensor's dtype, so a later cast must start from the rounded ones."""
    storage = _copied(sketch)
    values, low, high = storage.values, storage.values.low, storage.values.high
    whole = values.kind in ("integers", "arange")
    if sketch.meta.is_floating_point() or (whole and (sketch.meta.dtype is not torch.bool or 0 <= low <= high <= 1)):
        return storage
    if sketch.meta.dtype is torch.bool:
        return _like_these([int(bool(low))] if values.kind == "constant" else [0, 1])
    low, high = (low - 3 * high, low + 3 * high) if values.kind == "normal" else (low, high)
    return _like_these([int(low), int(high)])


def refill(sketch: Sketch, values: Values, line: int, caveat: str = "") -> Sketch:
    if sketch.in_part:  # the rest of the storage keeps its values
        overwritten(sketch, line).storage = Storage(values, caveat)
    else:
        sketch.storage.values, sketch.storage.caveat = values, caveat
    return sketch


def become(sketch: Sketch, other: Any) -> Sketch:
    """For what changes a tensor's layout in place."""
    vars(sketch).update(vars(_sketch(other)))
    return sketch


def overwritten(sketch: Sketch, line: int) -> Sketch:
    sketch.storage.caveat = f"what line {line} writes into it is left out"
    return sketch


def attribute(sketch: Sketch, name: str, line: int) -> Any:
    meta = sketch.meta
    device = "cpu" if sketch.on_host else "cuda"
    properties = {"shape": tuple(meta.shape), "ndim": meta.ndim, "dtype": meta.dtype, "device": device}
    if name in properties:
        return properties[name]
    if name == "data":
        return _view("detach", sketch)
    if name in ("T", "mT"):
        return _view("permute", sketch, range(meta.ndim)[::-1]) if name == "T" else _view("transpose", sketch, -1, -2)
    if name in _QUERIES:
        return Builtin(lambda *args: _as_plain(getattr(sketch.meta, name)(*_plain(args))), owner=sketch)
    fill = partial(refill, sketch, line=line)
    methods: dict[str, Callable[..., Sketch]] = {
        "to": partial(_to, sketch),
        "type": partial(_to, sketch),
        "cuda": lambda *_: _to(sketch, device="cuda"),
        "cpu": lambda: _to(sketch, device="cpu"),
        "expand_as": lambda other: _view("expand", sketch, _sketch(other).meta.shape),
        "requires_grad_": lambda *_, **__: sketch,
        "resize_": lambda *sizes: become(sketch, replace(sketch, meta=_new(sizes, NORMAL, meta.dtype).meta)),
        "zero_": lambda: fill(_constant(0)),
        "fill_": lambda value: fill(_constant(value)),
        "random_": lambda low, high=None: fill(_integers(*((0, low) if high is None else (low, high)))),
        "uniform_": lambda low=0.0, high=1.0: fill(replace(_UNIT, low=_number(low), high=_number(high))),
        "normal_": lambda mean=0.0, std=1.0: fill(replace(NORMAL, low=_number(mean), high=_number(std))),
    }
    method = partial(Builtin, owner=sketch, writes=name.endswith("_"))
    if name in methods:
        return method(methods[name], lenient=True)
    if name in _VIEWS or name in _CASTS:
        return method(partial(_view, name, sketch) if name in _VIEWS else partial(_to, sketch, _CASTS[name]))
    if name.removesuffix("_") in _VIEWS:
        return method(lambda *args, **keywords: become(sketch, _view(name[:-1], sketch, *args, **keywords)))
    if reshapes(name):
        return Unknown(line, f"the tensor method {name} is not one that the importer follows", holds=(sketch,))
    if name.endswith("_"):
        return method(lambda *_, **__: overwritten(sketch, line), lenient=True)
    raise UnreadableError(f"the tensor method {name} is not one that the importer follows")


def reshapes(method: str) -> bool:
    """Of the methods that end in an underscore, whether it may change more than a tensor's values."""
    return method[:-1] in _VIEWS or method in ("set_", "resize_", "resize_as_", "swapdims_") or method.startswith("_")


def _as_plain(result: Any) -> Any:
    return tuple(result) if isinstance(result, tuple) else result


def subscript(sketch: Sketch, index: Any) -> Sketch:
    items = index if isinstance(index, tuple) else (index,)
    if any(isinstance(item, list | tuple | range) for item in items):
        raise UnreadableError("expected integers and slices to index a tensor")
    return _view("__getitem__", sketch, items)


def arithmetic(operator: ast.AST, lhs: Any, rhs: Any) -> Sketch:
    """A tensor scaled or shifted by a number, or compared with one to make a mask."""
    sketch, number = (lhs, rhs) if isinstance(lhs, Sketch) else (rhs, lhs)
    number, values = _number(number), sketch.storage.values
    if isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        mask = _to(sketch, dtype=torch.bool, copy=True)
        return replace(mask, storage=Storage(_integers(0, 2), "the mask is true for a random half"))
    scale: Number
    if isinstance(operator, ast.Add | ast.Sub):
        sign = -1 if isinstance(operator, ast.Sub) else 1
        scale, shift = (1, sign * number) if sketch is lhs else (sign, number)
    elif isinstance(operator, ast.Mult) or (isinstance(operator, ast.Div) and sketch is lhs):
        scale, shift = number if isinstance(operator, ast.Mult) else 1 / number, 0
    else:
        raise UnreadableError("only scaling and shifting of input tensors is followed")
    low, high = values.low * scale + shift, values.high * scale + shift
    if values.kind == "normal":
        storage = Storage(replace(values, low=low, high=abs(values.high * scale)))
    elif values.kind in ("constant", "uniform") or (scale == 1 and shift == int(shift)):
        storage = Storage(replace(values, low=min(low, high), high=max(low, high)))
    else:
        storage = _like_these([low, high])
    becomes_float = not sketch.meta.is_floating_point() and isinstance(scale + shift, float)
    return replace(_to(sketch, dtype=torch.float32 if becomes_float else None, copy=True), storage=storage)


_FILLS = {"randn": NORMAL, "rand": _UNIT, "empty": NORMAL, "ones": _constant(1), "zeros": _constant(0)}
DERIVED: dict[str, Callable[..., Sketch]] = {
    **{f"{name}_like": _like(values) for name, values in (_FILLS | {"full": NORMAL}).items()},
    **{name: partial(_view, name) for name in _VIEWS},
    "randint_like": _randint_like,
}
FACTORIES: dict[str, Callable[..., Sketch]] = {
    **{name: _filled(values) for name, values in _FILLS.items()},
    "randint": _randint,
    "full": _full,
    "arange": _arange,
    "randperm": _randperm,
    "tensor": _tensor,
    "as_tensor": _tensor,
    "scalar_tensor": _tensor,
    "make_tensor": _make_tensor,
    "empty_strided": _empty_strided,
    "rand_strided": _empty_strided,
}
