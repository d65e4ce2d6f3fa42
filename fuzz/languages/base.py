"""All that the campaign, the workers, the minimizer and the report may know of a case."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Generic, TypeVar

from corpus.entry import Entry
from fuzz.languages.drawing import Drawing
from fuzz.languages.edits import Candidate, Edit, Pass
from fuzz.languages.outline import Kin, Outline
from fuzz.steering import Steering
from oracles import Numerics, Verdict
from oracles.failures import Failure
from oracles.timing import Function

C = TypeVar("C")  # a case, which must pickle
L = TypeVar("L")  # bounds on the cases to generate, which a target narrows


def _no_eager(case: object, device: str) -> Function:
    raise TypeError("expected a language with `eager`, since it has timed cases")


@dataclass(frozen=True, kw_only=True)
class Language(Generic[C, L]):
    """A kind of program. Where a case must be valid, an invalid one raises FusionError or RecipeError."""

    name: str  # under which `corpus.formats` encodes and decodes its cases

    op_words: Mapping[str, Sequence[str]]  # the ops that each word of `--ops` stands for
    limits: Callable[..., L]  # from a campaign's settings, as keywords; raises ValueError
    vocabulary: Callable[[L], tuple[list[str], list[str]]]  # the ops and the dtypes that limits allow
    generate: Callable[[Random, L, Steering | None], C]
    mutate: Callable[[Random, C, L, Steering | None], C | None]

    op_names: Callable[[C], list[str]]  # one for each op that a case calls
    features: Callable[[C], frozenset[str]]  # such as op:pad, dtype:Half and pair:pad>sum
    feature_groups: Mapping[str, Collection[str]]  # the others that can be listed, under their titles in the report
    pair_sides: Callable[[Collection[str]], tuple[list[str], list[str]]]  # the producers and consumers of these ops

    make_calls: Callable[[C, str], Sequence[Any]]  # each call's inputs, on a device; may raise Skip
    check_calls: Callable[[C, Sequence[Any]], None]
    # Before a call with these inputs, on a device and on a target with these numerics: the judge of what it gives.
    expect: Callable[[C, Any, str, Numerics], Callable[[Any, Any], Verdict]]
    signature: Callable[[Failure, C], str]
    is_timed: Callable[[C], bool] = lambda case: False  # limits with `timed` ask for such cases
    convolves: Callable[[C], bool] = lambda case: False  # whether cuDNN's settings matter to a valid case
    eager: Callable[[C, str], Function] = _no_eager  # on a device: what a timed case is held against

    candidate: Callable[[C], Candidate]
    passes: Sequence[Pass]  # in the order that they run
    edited: Callable[[Candidate, Edit], Candidate | None]  # None unless that gives another valid case

    outline: Callable[[C], Outline]  # to ask whether one case contains another
    wiring: Callable[[C], Outline]  # the same without its conditions, which take most of the time
    kin: Kin
    glue: Collection[str]  # ops and kinds of op that a failure often needs as neighbours, and is seldom about
    cutting: Callable[[frozenset[int]], Edit]  # takes out the ops at these positions, and feeds their results in
    with_ones: Edit  # fills every input with them
    # Small edits that may end a failure, by name. Each takes a trait away, or is named by `edits.swap_name`.
    remedies: Callable[[Any], Mapping[str, Sequence[Edit]]]

    listing: Callable[[C], str]  # the program alone
    repro: Callable[[Entry], str]  # a script for the entry's target that runs without fusefuzz
    printers: Mapping[str, Callable[[Entry], str]]  # for `show --as`
    draw: Callable[[C], Drawing]
