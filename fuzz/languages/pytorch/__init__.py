"""Torch programs: views, writes, gradients and hundreds of operators, for any backend of torch.compile."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from corpus import formats
from corpus.export.issue import as_issue
from corpus.large import make_large
from corpus.pytorch.case import TorchCase
from corpus.pytorch.inputs import make_inputs
from corpus.pytorch.repro import as_repro, convolves
from corpus.pytorch.source import as_function, function_text
from corpus.pytorch.validity import check_case
from corpus.recipes import make_tensor
from fuzz.errors import Skip
from fuzz.languages.base import Language
from fuzz.languages.large import with_timed_defaults
from fuzz.languages.pytorch import diagram, features, grammar, shrinking
from fuzz.languages.pytorch.evaluation import evaluate
from fuzz.languages.pytorch.limits import OP_WORDS, TorchLimits
from fuzz.languages.pytorch.shrinking import graph, remedies, tensors
from oracles import Verdict
from oracles.sampled import Expectation, Guard, UndefinedError
from oracles.sampled.calls import copied
from oracles.timing import with_backward


def _limits(huge: bool = False, **chosen: Any) -> TorchLimits:
    return TorchLimits(**with_timed_defaults(chosen, max_ops=8))


def _make_calls(case: TorchCase, device: str) -> list[list[Any]]:
    check_case(case)
    return [make_inputs(case.program, call, device, make_large if case.timed else make_tensor) for call in case.calls]


def _check_calls(case: TorchCase, _: object) -> None:
    evaluate(case)


def _expect(case: TorchCase, inputs: Sequence[Any], device: str, _: object) -> Callable[[Any, Any], Verdict]:
    function = as_function(case.program, device)
    try:
        if any(node.op.startswith("_foreach") for node in case.program.nodes):
            with warnings.catch_warnings(action="ignore"), Guard():  # type: ignore[no-untyped-call]
                function(*copied(inputs))  # on a GPU, it may race with itself
        return Expectation(function, inputs, as_function(case.program, "cpu")).judge
    except torch.OutOfMemoryError:
        raise
    except UndefinedError as error:
        raise Skip(f"torch eager gives no meaning to {error}") from None
    except RuntimeError:  # it took the case on a CPU, with every op watched
        raise Skip("torch eager refuses it on this device") from None


TORCH: Language[TorchCase, TorchLimits] = Language(
    name=formats.TORCH,
    op_words=OP_WORDS,
    limits=_limits,
    vocabulary=lambda limits: (sorted(limits.ops), sorted(dtype.name for dtype in limits.dtypes)),
    generate=grammar.generate,
    mutate=grammar.mutate,
    op_names=lambda case: [node.op for node in case.program.nodes],
    features=features.features,
    feature_groups={"Traits of torch programs": features.TRAITS},
    pair_sides=features.pair_sides,
    make_calls=_make_calls,
    check_calls=_check_calls,
    expect=_expect,
    signature=features.signature,
    is_timed=lambda case: case.timed,
    convolves=convolves,
    eager=lambda case, device: with_backward(as_function(case.program, device)),
    candidate=shrinking.candidate,
    passes=shrinking.PASSES,
    edited=shrinking.edited,
    outline=features.outline,
    wiring=features.wiring,
    kin=remedies.KIN,
    glue=remedies.GLUE,
    cutting=graph.cutting,
    with_ones=tensors.WITH_ONES,
    remedies=remedies.remedies,
    listing=lambda case: function_text(case.program),
    repro=as_repro,
    printers={
        "script": as_repro,
        "torch": as_repro,
        "issue": lambda entry: as_issue(entry, entry.repro or as_repro(entry)),
    },
    draw=diagram.draw,
)
