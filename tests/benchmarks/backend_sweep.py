"""The torch.compile backend against eager, on torch's own samples of the ops that it fuses.

python -m tests.benchmarks.backend_sweep [--device cuda] [--jobs 16] [--minutes 2] [--ops REGEX] [--values]

Each case is a sample or an error input of one OpInfo, with drawn dtypes, layouts and numbers, forward and backward.
Errors, dtypes, shapes and strides are compared. Only `--values` builds and runs the kernels, which takes far longer.
torch's samples need `pip install expecttest`.
"""

import argparse
import logging
import multiprocessing
import re
import sys
import time
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count, islice
from queue import Empty
from random import Random

import torch
from torch.fx import Interpreter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser.backend import Backend
from fuser.backend.decompositions import decompositions
from fuser.backend.prepare import is_draw, is_write, prepare
from fuser.backend.translate import can_fuse
from fuser.backend.values import example
from fuser.backend.views import VIEWS

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
NUMBERS = [-1e9, 1e39, 300, -1, 0.5]
MAX_SAMPLES = 60


class DryBackend(Backend):
    """Builds no kernel. A node that would fuse gives what a region would: no error, and the traced layout."""

    def __init__(self, device):
        super().__init__(on_region=print)  # never called, but it keeps these passes out of the disk cache
        self.device = device

    def _compile(self, settings, coverage, kind, device_type, module):
        def fusable(node):
            return not (is_write(node) or is_draw(node)) and can_fuse(node, self.device)

        fused = {node for node in prepare(module.graph, fusable) if fusable(node) and node.target not in VIEWS}

        class Dry(Interpreter):
            def run_node(self, node):
                if node not in fused:
                    return super().run_node(node)
                traced = example(node)
                result = torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device=traced.device)
                # A region checks its indices.
                with suppress(*() if re.search("gather|index|embedding", str(node.target)) else [Exception]):
                    return result.copy_(super().run_node(node))
                return result.zero_()

        def run(arguments):
            return Dry(module).boxed_run(arguments)

        run._boxed_call = True
        return run


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **kwargs or {})


class Reasons(logging.Handler):
    """Why the backend left ops to torch."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def samples_of(info, device):
    """(arguments, whether they may be varied) for an op that the backend has a part in."""
    dtype = next(each for each in (torch.float32, *DTYPES, torch.complex64) if info.supports_dtype(each, device))
    samples = list(islice(info.sample_inputs(device, dtype), MAX_SAMPLES))
    with Calls() as calls:
        for sample in samples[:: len(samples) // 4 + 1]:
            info.op(sample.input, *sample.args, **sample.kwargs)
    work = {op for op in calls.ops if not op.is_view}
    # Eager's batch norm is several ops, which tracing replaces before the backend sees them.
    if not work or (work - decompositions().keys() and not re.search("(batch|instance)_norm", info.name)):
        return []
    errors = [each.sample_input for each in info.error_inputs(device)] if info.error_inputs_func else []
    return [(((each.input, *each.args), each.kwargs), at < len(samples)) for at, each in enumerate(samples + errors)]


def laid_out(tensor, random):
    if tensor.layout is not torch.strided:
        return tensor
    order = list(range(tensor.ndim))
    kind = random.choice(["same", "channels last", "permuted", "gaps"])
    if kind == "channels last":
        order = order[:1] + order[2:] + order[1:2]
    elif kind != "same":
        random.shuffle(order)
    stored = tensor.permute(order).contiguous()
    if kind == "gaps":
        stored = torch.stack([stored, stored], -1)[..., 0]
    return stored.permute([order.index(dim) for dim in range(tensor.ndim)])


def varied(arguments, random):
    """Tensors of the first one's dtype get others. Indices and masks keep theirs, and so stay valid."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    first = random.choice(FLOATS if random.random() < 0.6 else DTYPES)
    rest = first if random.random() < 0.6 else random.choice([torch.float32, random.choice(DTYPES)])

    def vary(tensor):
        dtype = tensor.dtype if tensor.dtype != tensors[0].dtype else first if tensor is tensors[0] else rest
        return laid_out(tensor.to(dtype), random)

    arguments = tree_map_only(torch.Tensor, vary, arguments)
    return tree_map_only(float, lambda each: random.choice(NUMBERS) if random.random() < 0.3 else each, arguments)


def observe(function, arguments, backward):
    """The results and then the gradients, by name; or the error."""

    def fresh(tensor):
        if tensor.layout is not torch.strided:
            return tensor
        copy = tensor.new_empty(0).set_(tensor.untyped_storage().clone(), tensor.storage_offset(), *layout(tensor))
        return copy.requires_grad_(backward and copy.is_floating_point())

    args, keywords = tree_map_only(torch.Tensor, fresh, arguments)
    try:
        results = [each for each in tree_leaves(function(*args, **keywords)) if isinstance(each, torch.Tensor)]
        seen = {f"result {number}": each for number, each in enumerate(results)}
        if ends := [each for each in results if each.requires_grad]:
            leaves = [each for each in tree_leaves((args, keywords)) if getattr(each, "requires_grad", False)]
            gradients = torch.autograd.grad(ends, leaves, list(map(torch.ones_like, ends)), allow_unused=True)
            seen |= {f"gradient {number}": each for number, each in enumerate(gradients) if each is not None}
    except Exception as error:
        return error
    return seen


def layout(tensor):
    return tuple(tensor.shape), tensor.stride()


def difference(mine, eager, values):
    """(kind, detail), or None."""
    if isinstance(mine, Exception) or isinstance(eager, Exception):
        if isinstance(mine, Exception) and isinstance(eager, Exception):
            return None
        if "ZeroDivisionError" in str(eager):  # only on the CPU
            return None
        return ("raises", repr(mine)) if isinstance(mine, Exception) else ("does not raise", repr(eager))
    for name in sorted(eager.keys() & mine.keys(), reverse=True):
        a, b, what = mine[name], eager[name], name.split()[0]
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{what}'s dtype or shape", f"{name} is {describe(a)}, not {describe(b)}"
        if a.numel() and any(n > 1 and x != y for n, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)):
            return f"{what}'s strides", f"{name} is {describe(a)}, not {describe(b)}"
        narrowest = min(each.itemsize for each in eager.values())
        tolerance = 0 if not a.is_floating_point() else 0.05 if narrowest < 4 else 1e-3
        if values and not torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True):
            return f"{what}'s values", f"{name} is off by {(a.double() - b.double()).abs().nan_to_num().max():.3g}"
    return None


def describe(tensor):
    strides = "" if tensor.layout is not torch.strided or tensor.is_contiguous() else tensor.stride()
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"


def run_case(info, arguments, backward, options, reasons):
    def function(*args, **keywords):
        return op(*args, **keywords)

    op = info.op
    torch.compiler.reset()
    reasons.lines.clear()
    eager = observe(function, arguments, backward)
    backend = Backend() if options.values or options.dynamic else DryBackend(options.device)
    mine = observe(torch.compile(function, backend=backend, dynamic=options.dynamic), arguments, backward)
    if options.device == "cuda":
        torch.cuda.synchronize()  # after a device-side assert, this ends the worker
    if found := difference(mine, eager, options.values):
        return found
    doubts = [line for line in reasons.lines if "eager says" in line]
    return ("left, though eager runs it", doubts[0]) if doubts and not isinstance(eager, Exception) else None


def work(job, seed, options, deadline, findings):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    log = logging.getLogger("fuser.backend")
    log.setLevel(logging.DEBUG)
    log.addHandler(reasons := Reasons())
    log.propagate = False
    random, samples = Random(seed), {}
    infos = [info for info in op_db if re.search(options.ops, info.name)]
    infos = infos[job :: options.jobs] or infos
    while infos and time.time() < deadline:
        info = random.choice(infos)
        if info.full_name not in samples:
            samples[info.full_name] = []
            with suppress(Exception):
                samples[info.full_name] = samples_of(info, options.device)
        if not samples[info.full_name]:
            infos.remove(info)
            continue
        # Of two samples the one with more axes, as those have more layouts.
        arguments, valid = max(random.choices(samples[info.full_name], k=2), key=lambda each: rank(each[0]))
        arguments = varied(arguments, random) if valid else arguments
        backward = valid and info.supports_autograd and random.random() < 0.4
        found = run_case(info, arguments, backward, options, reasons)
        findings.put((info.full_name, found, repr(tree_map_only(torch.Tensor, describe, arguments))))


def rank(arguments):
    return max((each.ndim for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--ops", default="", help="a regular expression for OpInfo names")
    parser.add_argument("--values", action="store_true", help="run the kernels, and compare values too")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes; runs the kernels")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    findings, seeds, deadline = context.Queue(), count(1000 * options.seed), time.time() + 60 * options.minutes

    def start(job):
        worker = context.Process(target=work, args=(job, next(seeds), options, deadline, findings), daemon=True)
        worker.start()
        return worker

    workers = [start(job) for job in range(options.jobs)]
    cases, differences, deaths = Counter(), defaultdict(list), 0
    while time.time() < deadline + 10 and not (findings.empty() and all(each.exitcode == 0 for each in workers)):
        with suppress(Empty):
            name, found, arguments = findings.get(timeout=0.5)
            cases[name] += 1
            if found:
                differences[found[0], name].append((arguments, found[1]))
        for job, worker in enumerate(workers):
            if worker.exitcode:
                workers[job], deaths = start(job), deaths + 1

    for (kind, name), found in sorted(differences.items()):
        arguments, detail = min(found, key=lambda each: len(each[0]))
        arguments = arguments.replace("'", "")
        print(f"{kind}: {name}, {len(found)} of {cases[name]}\n    {arguments[:150]}\n    {detail[:170]}")
    different = sum(map(len, differences.values()))
    print(f"{cases.total()} cases of {len(cases)} ops on {options.device}: {different} differ, {deaths} workers died")
    return int(bool(different or deaths or not cases))


if __name__ == "__main__":
    sys.exit(main())
