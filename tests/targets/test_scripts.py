"""What a standalone script demands of its target."""

import sys
import types
from dataclasses import replace

import pytest

import fuser
from corpus.case import Values
from corpus.entry import Entry
from corpus.export import as_script, tolerances
from tests.targets.helpers import case_of
from tests.triage.support import round_trip_difference, run_script


def quotients(size):
    """About half of the divisors are zero, and the oracle leaves those quotients open."""
    case = case_of(lambda ops, x: ops.div(6, x), fuser.DataType.Int, (size,))
    [[recipe]] = case.calls
    return replace(case, calls=((replace(recipe, values=Values(kind="integers", low=0, high=1)),),))


def run_spoiled(monkeypatch, case, spoil):
    class Spoiled(fuser.FusionDefinition):
        def execute(self, inputs):
            [output] = super().execute(inputs)
            spoil(output, inputs[0] == 0)
            return [output]

    monkeypatch.setitem(
        sys.modules, "spoiled", types.SimpleNamespace(FusionDefinition=Spoiled, DataType=fuser.DataType)
    )
    run_script(as_script(Entry(case, target="spoiled")))


def spoil_all_open(output, is_open):
    output[is_open] = 77


def spoil_last_decided(output, is_open):
    output[(~is_open).nonzero()[-1]] = 77


@pytest.mark.parametrize("size", [21, 1003, 2**16])
def test_a_script_skips_the_undecided_elements_and_no_others(monkeypatch, size):
    case = quotients(size)
    run_spoiled(monkeypatch, case, spoil_all_open)
    with pytest.raises(AssertionError, match="Mismatched elements: 1 /"):
        run_spoiled(monkeypatch, case, spoil_last_decided)
    assert round_trip_difference(case, as_script(Entry(case))) is None


def test_a_mask_too_long_to_print_gives_way_to_a_count(monkeypatch):
    monkeypatch.setattr(tolerances, "_MAX_PACKED_CHARACTERS", 100)
    case = quotients(1003)
    assert "undecided=" in as_script(Entry(case)).rpartition("fd.execute")[2]
    run_spoiled(monkeypatch, case, spoil_all_open)
    with pytest.raises(AssertionError):
        run_spoiled(monkeypatch, case, lambda output, is_open: output.fill_(77))
