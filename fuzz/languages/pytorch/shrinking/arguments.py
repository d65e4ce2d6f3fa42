"""A pass that drops arguments, and makes numbers of the rest as plain as it can."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from corpus.pytorch.case import Arg, Node, Ref, TorchCase
from fuzz.languages.edits import Edit
from fuzz.languages.pytorch.shrinking.subject import Subject


def arguments(subject: Subject) -> Iterator[Edit]:
    inputs = {spec.name for spec in subject.case.program.inputs}
    for at, node in enumerate(subject.nodes):
        yield from (Edit(_without_keyword, at, name) for name, _ in node.keywords)
        for place, arg in enumerate(node.args):
            if isinstance(arg, tuple) and len(arg) > 1 and isinstance(arg[0], Ref):
                yield from (Edit(_with_arg, at, place, arg[:drop] + arg[drop + 1 :]) for drop in range(len(arg)))
            elif place and arg in inputs:
                yield Edit(_with_arg, at, place, 2)
        if len(node.args) > 1:
            yield Edit(_without_last, at)
        leaves: list[Arg] = []
        node.mapped(leaves.append)
        yield from (
            Edit(_with_leaf, at, place, repr(new), new) for place, old in enumerate(leaves) for new in _plainer(old)
        )


def _plainer(arg: Arg) -> list[Arg]:
    """Never 0, which some of eager's kernels would divide by."""
    if isinstance(arg, float):
        return [1.0, 2.0]
    return [each for each in (1, 2, arg // 2, -1) if 0 < abs(each) < abs(arg)] if type(arg) is int else []


def _with_node(subject: Subject, at: int, node: Node) -> TorchCase:
    return subject.with_program(nodes=(*subject.nodes[:at], node, *subject.nodes[at + 1 :]))


def _without_keyword(subject: Subject, at: int, name: str) -> TorchCase | None:
    node = subject.nodes[at]
    kept = tuple(each for each in node.keywords if each[0] != name)
    return None if name == "device" else _with_node(subject, at, replace(node, keywords=kept))


def _without_last(subject: Subject, at: int) -> TorchCase:
    return _with_node(subject, at, replace(subject.nodes[at], args=subject.nodes[at].args[:-1]))


def _with_arg(subject: Subject, at: int, place: int, arg: Arg) -> TorchCase:
    args = subject.nodes[at].args
    return _with_node(subject, at, replace(subject.nodes[at], args=(*args[:place], arg, *args[place + 1 :])))


def _with_leaf(subject: Subject, at: int, place: int, _: str, new: Arg) -> TorchCase:
    """The text keeps the edits for 1 and 1.0 apart."""
    places = count()

    def change(old: Any) -> Any:
        return new if next(places) == place else old

    return _with_node(subject, at, subject.nodes[at].mapped(change))
