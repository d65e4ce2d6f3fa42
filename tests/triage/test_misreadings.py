"""Python and torch that change what a script means, and that a careless reader would pass over."""

import pytest

from fuser import DataType
from tests.triage.support import case_of, only

DEFINITION = """\
with FusionDefinition() as fd:
    x = fd.define_tensor([-1, -1])
    fd.add_output(fd.ops.sum(x, dims))
"""
OVERWRITTEN = "input 0: what line 6 writes into it is left out"


@pytest.mark.parametrize(
    "prelude",
    [
        "def change():\n    global dims\n    dims = [1]\nchange()",
        "def outer():\n    own = [0]\n    def inner():\n        nonlocal own\n        own = [1]\n"
        "    inner()\n    return own\ndims = outer()",
        "if len(dims) == 2: dims = [0]\nelse: dims = [1]",
        "dims = other = [0]\nother *= 0\nother += [1]",
        "def check(found):\n    assert found\n    return [1]\ndims = check(dims)",
        "dims = [1]\nglobal memory",
        "match this:\n    dims = [1]",
    ],
)
def test_what_changes_a_value_is_followed(prelude):
    assert case_of(f"dims = [0]\n{prelude}\n{DEFINITION}").program.nodes[0].args[1] == (1,)


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [
        ("del dims[0]", "line 2: Delete statements are not followed"),
        ("import random; random.shuffle(dims)", "line 2: random.shuffle is not"),
        ("match 1:\n    case 1:\n        dims = [0]\n    case _:\n        dims = [1]", "line 2: Match statements"),
        ("dims = [max(dims, key=abs)]", "line 2: TypeError: as the importer follows it, this function got"),
    ],
)
def test_or_else_it_is_refused(prelude, cause):
    result = only(f"dims = [0, 1]\n{prelude}\n{DEFINITION}")
    assert result.status == "unsupported" and result.notes[0].startswith(cause)


@pytest.mark.parametrize("marked", ["+    x = fd.ops.abs(x)", "-    fd.add_output(x)", "* x = fd.ops.abs(x)"])
def test_a_marked_line_is_neither_skipped_nor_taken(marked):
    result = only(DEFINITION.replace("dims", "[0]").replace("    fd.add", f"{marked}\n    fd.add"))
    assert result.status == "truncated" and result.notes[0].startswith("line 3: cannot read")


def test_a_bullet_after_the_script_is_prose():
    assert len(case_of(f"dims = [0]\n{DEFINITION}- x = fd.ops.abs(x) helps").program.nodes) == 1


@pytest.mark.parametrize(
    ("first", "then", "expected", "note"),
    [
        ("torch.ones(2, 3)", "t.t_()", ((3, 2), (1, 3), 0, 1, 1), ""),
        ("torch.randn(2, 3)", "t.resize_(4, 5)", ((4, 5), (5, 1), 0, 0, 1), ""),
        ("torch.ones(2, 3)", "t.data = torch.zeros(4, 5)", ((4, 5), (5, 1), 0, 0, 0), ""),
        ("torch.ones(4, 3)[1:, :2]", "t *= 2", ((3, 2), (3, 1), 3, 2, 2), ""),
        ("torch.ones(2, 3)", "t[0].zero_()", ((2, 3), (3, 1), 0, 1, 1), OVERWRITTEN),
        ("torch.ones(2, 3)", "torch.nn.init.eye_(t)", ((2, 3), (3, 1), 0, 1, 1), OVERWRITTEN),
        ("torch.full((2, 3), 5).bool()", "t = t.float()", ((2, 3), (3, 1), 0, 1, 1), ""),
        ("torch.full((2, 3), 2.5).int()", "t = t.float()", ((2, 3), (3, 1), 0, 2, 2), ""),
        ("torch.ones(3, 2).T", "t = torch.randint_like(t, 5)", ((2, 3), (1, 2), 0, 0, 4), ""),
        (
            "torch.ones(3, 2).T",
            "t = torch.zeros_like(t, memory_format=torch.contiguous_format)",
            ((2, 3), (3, 1), 0, 0, 0),
            "",
        ),
        ("torch.ones(2)", "t = t.as_strided((2, 3), (3, 1))", ((2, 3), (3, 1), 0, 1, 1), "too short"),
    ],
)
def test_what_changes_an_input_is_followed_or_noted(first, then, expected, note):
    result = only(f"dims = [0]\n{DEFINITION}t = {first}\n{then}\nfd.execute([t])")
    (recipe,) = result.entry.case.calls[0]
    assert (recipe.shape, recipe.strides, recipe.offset, recipe.values.low, recipe.values.high) == expected
    assert [note in each for each in result.notes] == [True] * bool(note)


def test_a_call_keeps_the_layout_that_it_got():
    case = case_of(f"dims = [0]\n{DEFINITION}t = torch.ones(2, 3)\nfd.execute([t])\nt.t_()\nfd.execute([t])")
    assert [call[0].shape for call in case.calls] == [(2, 3), (3, 2)]


@pytest.mark.parametrize("calls", ["fd.execute([{}])", "inputs = [{}]\nfd.execute(inputs)"])
@pytest.mark.parametrize("tensor", ["torch.ones(10**10, 10**10)", "torch.tensor([[0] * 10**6])"])
def test_an_input_past_a_limit_is_not_swapped_for_a_small_one(calls, tensor):
    result = only(f"dims = [0]\n{DEFINITION}{calls.format(tensor)}")
    assert result.status == "unsupported" and "than the limit of" in result.notes[0]


def test_torch_defaults():
    program = case_of(
        'torch.set_default_dtype(torch.float64)\ntorch.set_default_device("cuda")\n'
        "inputs = [torch.randn(()), torch.arange(3), torch.ones(2, dtype=torch.float32)]\n"
        "with FusionDefinition() as fd:\n    for each in inputs:\n        fd.add_output(fd.from_pytorch(each))\n"
    ).program
    assert [spec.dtype for spec in program.inputs] == [DataType.Double, DataType.Int, DataType.Float]
    assert not program.inputs[0].is_cpu


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("for n in sizes():\n    fd.execute([torch.ones(n, 2)])", "line 5: sizes is not defined"),
        ("fd.execute(['text'])", "line 5: expected a tensor or a number"),
    ],
)
def test_made_inputs_say_why_the_given_ones_are_not_used(calls, cause):
    assert only(f"dims = [0]\n{DEFINITION}{calls}").notes == (f"missing inputs made from the declarations ({cause})",)
