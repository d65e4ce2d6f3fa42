"""Every pointwise op, cast and reduction on every dtype that a target takes, with special values.

python -m tests.benchmarks.op_sweep --target inductor --out DIR [--chained]

A campaign gets to each of these in the end. Where a compile takes seconds this is quicker, as many share one. Each that
fails by itself is saved as an entry, for `fusefuzz minimize`.
"""

import argparse
import re
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from corpus.case import Case, TensorRecipe, Values
from corpus.entry import Entry
from corpus.store import write_entry
from fuser import FusionDefinition, FusionError
from fuser.ir import DTYPES, OPS, DataType, Family, Kind, Takes
from fuzz.languages import with_failure
from fuzz.workers.pool import Job, Pool

BATCH = 16


def forms(limits, dtype):
    """(name, build) pairs. `build(ops, new)` makes one op, and gets its tensors from `new()`."""
    number = {Kind.BOOL: True, Kind.INT: 3}.get(dtype.kind, 3.0)
    for name, op in OPS.items():
        if dtype not in limits.usable.get(name, ()):
            continue
        if op.family is Family.POINTWISE and op.pointwise:
            scalars = [param.takes is Takes.SCALAR for param in op.params]
            for mask in [scalars, *([[False, True]] if scalars == [False, False] else [])]:
                yield (
                    f"{name}{'-number' * mask[-1]}",
                    lambda ops, new, name=name, mask=mask: narrowed(
                        ops, getattr(ops, name)(*(number if scalar else new() for scalar in mask)), dtype, name
                    ),
                )
        elif name in ("sum", "prod", "max", "min", "var"):
            for dim in (0, 1):
                yield f"{name}-{dim}", lambda ops, new, name=name, dim=dim: getattr(ops, name)(new(), [dim])
    for other in DTYPES:
        if other in limits.dtypes and other is not dtype:
            yield f"cast-{other.name}", lambda ops, new, other=other: ops.cast(new(), other)


def narrowed(ops, result, dtype, name):
    """Back to 16 bits, which makes the op a native one for torch."""
    widens = dtype.is_narrow and OPS[name].pointwise.typing.name in ("ARITHMETIC", "FLOATING")
    return ops.cast(result, dtype) if widens else result


def case_of(batch, dtype, chained):
    """Each form has a size of its own, so that it gets a loop of its own: whole vectors and a tail.

    With `chained`, inputs are strided, which compilers seldom vectorize, and results go on to Double. That shows an
    intermediate which is kept in a wider type than its own.
    """
    recipes, step = [], 2 if chained else 1
    low, high = (0, 1) if dtype is DataType.Bool else (max(-9, dtype.lowest), 9)

    def new(width, seeds):
        seed = next(seeds)
        kind = "uniform" if dtype.kind is Kind.FLOAT and not seed else "integers"
        values = Values(kind=kind, low=low, high=high, seed=seed, special=0.25)
        recipes.append(TensorRecipe(dtype=dtype, shape=(5, width), strides=(step * width, step), values=values))
        return fd.define_tensor(shape=[5, width], contiguity=[True, not chained], dtype=dtype)

    with FusionDefinition() as fd:
        for width, _, build in batch:
            result = build(fd.ops, partial(new, width, count()))
            fd.add_output(fd.ops.cast(result, DataType.Double) if chained else result)
    return Case(fd.program, (tuple(recipes),))


def failures(pool, batch, dtype, chained):
    """Yields (name, case, outcome) for each form that does not pass by itself."""
    case = case_of(batch, dtype, chained)
    pool.submit(Job(case))
    while not (done := list(pool.poll())):
        pass
    [(_, outcome)] = done
    if outcome.passed:
        return
    if len(batch) == 1:
        yield batch[0][1], case, outcome
        return
    wrong = outcome.failure and outcome.failure.kind == "wrong-result"
    named = sorted(set(map(int, re.findall(r"^output (\d+)", outcome.failure.text, re.MULTILINE)))) if wrong else []
    for part in [[batch[at]] for at in named] or [batch[: len(batch) // 2], batch[len(batch) // 2 :]]:
        yield from failures(pool, part, dtype, chained)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="fuser")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtypes", nargs="+", default=[dtype.name for dtype in DTYPES])
    parser.add_argument("--chained", action="store_true", help="strided inputs, and a cast after each op")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with Pool(arguments.target, arguments.device, 1, 300) as pool:
        for dtype in (DataType[name] for name in arguments.dtypes if DataType[name] in pool.limits.dtypes):
            valid = []
            for name, build in forms(pool.limits, dtype):
                with suppress(FusionError):
                    form = (67 + 2 * (len(valid) % BATCH), name, build)
                    case_of([form], dtype, arguments.chained)
                    valid.append(form)
            for start in range(0, len(valid), BATCH):
                for name, case, outcome in failures(pool, valid[start : start + BATCH], dtype, arguments.chained):
                    said = outcome.failure.message if outcome.failure else outcome.skipped or outcome
                    print(f"  {name} on {dtype.name}: {said}")
                    if outcome.failure:
                        entry = Entry(case, target=arguments.target, environment=pool.environment)
                        write_entry(with_failure(entry, outcome.failure), arguments.out / f"{name}-{dtype.name}.json")
            print(f"{dtype.name}: {len(valid)} forms", flush=True)


if __name__ == "__main__":
    main()
