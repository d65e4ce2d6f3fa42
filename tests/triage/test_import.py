import html
import json
import textwrap

import pytest

from corpus.case import SameAs, ScalarRecipe
from corpus.encoding import decode_entry, encode_entry
from corpus.importer import MAX_REPORT_BYTES, import_report
from corpus.layouts import call_types
from fuser import DataType, FusionError
from fuser.ir import verify
from tests.triage.support import case_of, chain_script, mutants, only, sample

PRINTED = sample("printed.txt")
SCRIPT = PRINTED[PRINTED.index("import torch") : PRINTED.index("Traceback")]
ERROR = PRINTED[PRINTED.index("Traceback") :]
TYPESET = PRINTED.replace("    ", "\u00a0" * 4).replace("'", "\u2019")


def ops(case):
    return [node.op for node in case.program.nodes]


def fusion(*lines, inputs=None):
    body = "".join(f"    {line}\n" for line in lines)
    return f"with FusionDefinition() as fd:\n{body}" + (f"fd.execute({inputs})\n" if inputs else "")


def test_a_printed_repro():
    result = only(PRINTED)
    case = result.entry.case
    table, index, scalar = case.calls[0]
    assert ops(case) == ["pad", "reshape", "gather", "mul", "slice"]
    assert (table.shape, table.strides, table.dtype) == ((5, 6), (1, 5), DataType.Half)
    assert (index.values.low, index.values.high, scalar) == (0, 6, ScalarRecipe(0.25))
    assert case.program.outputs[1].stride_order == (0, 1)
    assert len(result.notes) == 1 and "indices regenerated from 0 to 6" in result.notes[0]
    assert result.entry.origin["signature"] == "internal-assert: Padded axis has no producer"
    assert result.line == 9


def test_a_test_written_by_hand():
    case = case_of(sample("by_hand.txt"))
    assert ops(case) == ["var_mean", "add", "rsqrt", "mul", "div", "add", "size", "size", "mul", "reshape"]
    data, bias, _ = case.calls[0]
    assert (data.strides, data.values.low, data.values.high) == ((1, 3), -2, 2)
    assert (bias.shape, bias.strides, bias.offset) == ((3, 8), (0, 1), 1)
    assert case.calls == (case.calls[0],) * 2
    assert case.program.outputs[1].alias == case.program.inputs[2].value


def test_older_dialects():
    assert ops(case_of(sample("of_2022.txt"))) == ["truediv", "squeeze", "reshape", "sum", "permute", "add"]
    subclass = case_of(sample("subclass.txt"))
    assert subclass.calls[0][1:] == (ScalarRecipe(3), ScalarRecipe(5))
    assert subclass.program.nodes[1].args[1].value == 2.5


def each_line(prefix, text=PRINTED):
    return "".join(f"{prefix.format(number + 5)}{line}\n" for number, line in enumerate(text.splitlines()))


def prompted(first, later):
    starts = ("import", "from", "def", "with", "inputs", "fd.")
    return "".join(f"{first if line.startswith(starts) else later}{line}\n" for line in SCRIPT.splitlines()) + ERROR


FORMS = {
    "crlf and bom": PRINTED.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": PRINTED.replace("\n", "\r"),
    "utf-16": PRINTED.encode("utf-16"),
    "utf-16 without bom": PRINTED.encode("utf-16-be"),
    "windows-1252": f"Caf\u00e9\n{PRINTED}".encode("cp1252"),
    "utf-16 without bom, from a Chinese word on": f"\u9519\u8bef\n{PRINTED}".encode("utf-16-le"),
    "utf-16 cut inside a character": PRINTED.encode("utf-16")[:-1],
    "utf-32": PRINTED.encode("utf-32"),
    "windows-1252 in the code": TYPESET.encode("cp1252"),
    "utf-8 cut inside a character": f"{TYPESET}\u2026".encode()[:-1],
    "after the NULs of a rotated log": bytes(5000) + PRINTED.encode(),
    "quoted twice": each_line("> > "),
    "indented": textwrap.indent(PRINTED, "    "),
    "tabs and trailing spaces": PRINTED.replace("    ", "\t").replace("\n", "  \n"),
    "no-break spaces and curly quotes": TYPESET,
    "double spaced": PRINTED.replace("\n", "\n\n"),
    "indentation lost": "\n".join(map(str.strip, SCRIPT.split("\n"))) + ERROR,
    "glog": each_line("E0102 03:04:05.678000 42 a/b.py:7] [0/0] "),
    "unknown prefix": each_line("[job-7 step {}] | "),
    "line numbers": each_line("{:3}  ", SCRIPT) + ERROR,
    "diff": each_line("+", SCRIPT) + ERROR,
    "ipython": prompted("In [4]: ", "   ...: "),
    "console": prompted(">>> ", "... "),
    "nested fences, mislabelled": f"````cpp\n```bash\n{SCRIPT}```\n````\n{ERROR}",
    "escaped markdown": f"\\`\\`\\`\n{SCRIPT}".replace("_", "\\_").replace("[", "\\[") + ERROR,
    "glued prose": f"Run this: {SCRIPT[SCRIPT.index('def') :].strip()}and you get\n{ERROR}",
    "error first": ERROR + SCRIPT,
    "split across posts": PRINTED.replace(
        "    T6 =", "```\n\nuser2 commented\n\nThe rest (sorry:\n```python\n    T6 ="
    ),
    "no imports": PRINTED.replace("import torch\nfrom nvfuser import FusionDefinition, DataType\n", ""),
    "no execute": SCRIPT.replace("fd.execute(inputs)", "") + ERROR,
    "no with": SCRIPT.replace("with FusionDefinition() as fd:\n    nvfuser_fusion_id3(fd)", "") + ERROR,
    "web page": f"<!DOCTYPE html><script>a(</script><p>Hi</p><pre>{html.escape(PRINTED)}</pre>",
    "issue as json": json.dumps({"title": "Crash", "body": PRINTED}),
    "notebook": json.dumps({"cells": [{"source": PRINTED.splitlines(keepends=True)}]}),
    "through repr": f"log: {SCRIPT!r}\n{ERROR}",
    "a line quoted later": PRINTED + "I think this is to blame:\n\n    T6 = fd.ops.gather(T4, T5, dim=1)\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_report_in_another_form(form):
    expected, found = only(PRINTED), only(FORMS[form])
    assert (found.status, found.notes) == ("imported", expected.notes)
    assert found.entry.case == expected.entry.case
    assert found.failure.symptom == expected.failure.symptom


def test_each_script_of_a_thread_gets_its_own_status_and_failure():
    smaller = fusion("x = fd.define_tensor([-1])", "fd.add_output(fd.ops.neg(x))", inputs="inputs")
    unsupported = fusion("x = fd.define_tensor([2, 2])", "fd.add_output(fd.ops.scaled_mm(x, x))")
    thread = f"{PRINTED}\nSmaller:\n{smaller}Segmentation fault (core dumped)\n{unsupported}{SCRIPT[:500]}"
    first, second, third, fourth = import_report(thread.encode())
    assert [each.status for each in (first, second, third, fourth)] == ["imported"] * 2 + ["unsupported", "truncated"]
    assert (first.failure.kind, second.failure.kind) == ("internal-assert", "crash")
    assert "made from the declarations" in second.notes[0]
    assert third.notes[0].startswith(f"line {thread[: thread.index('scaled')].count(chr(10)) + 1}: scaled_mm")


def test_a_script_cut_anywhere_in_its_definition_is_truncated():
    for end in range(SCRIPT.index("shape="), SCRIPT.index("add_output(T7)") + 13, 7):
        result = only(f"{SCRIPT[:end]}\n\n{ERROR}")
        assert (result.status, result.entry) == ("truncated", None), SCRIPT[:end][-40:]
        assert result.notes[0].startswith("line ") and result.failure.file == "tables.cpp"


@pytest.mark.parametrize(
    ("old", "new", "status", "cause"),
    [
        ("nvfuser_fusion_id3", "nvfuser_incomplete_fusion", "truncated", "incomplete"),
        ("    T5 =", "    # T5 =", "truncated", "line 11: T5 is not defined"),
        ("    T5 =", "    ...\n    T5 =", "truncated", "left out"),
        ("[5, 2])", "[5, 2]]", "truncated", "line 10: cannot read"),
        ("fd.add_output(T8, stride_order=[0, 1])", "fd.add_output(T8, str", "truncated", "line 15"),
        ("DataType.Half", "DataType.UInt64", "unsupported", "UInt64"),
        ("ops.mul", "ops.frobnicate", "unsupported", "frobnicate"),
        ("dim=1", "dim=1, sparse=True", "unsupported", "sparse="),
        ("[5, 2])", "torch.load('shape.pt'))", "unsupported", "line 10: torch.load"),
        ("    T7 =", "    torch.helper(fd)\n    T7 =", "unsupported", "torch.helper"),
        ("    T8 =", "    if torch.coin():\n        T7 = fd.ops.neg(T7)\n    T8 =", "unsupported", "torch.coin"),
    ],
)
def test_what_cannot_be_read_gets_its_line_and_cause(old, new, status, cause):
    result = only(SCRIPT.replace(old, new))
    assert (result.status, result.entry) == (status, None)
    assert cause in result.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[5, 2])", "[5, 3])", "reshape(T1): new_shape: expected a shape of 10 elements"),
        ("[5, 2])", "[5, 2.0])", "new_shape"),
        ("dim=1", "dim=2", "expected an axis from -2 to 1"),
        (", dim=1", "", "dim"),
        ("contiguity=[True]", "contiguity=[True, True]", "contiguity"),
        ("add_output(T7)", "add_output(T7, alias_input=T6)", "alias_input"),
        ("(5, 6), (1, 5)", "(5, 6), (6, 1)", "expected stride"),
        ("torch.float16", "torch.float32", "expected dtype Half"),
    ],
)
def test_an_invalid_definition_is_kept_with_the_reason(old, new, cause):
    result = only(SCRIPT.replace(old, new))
    assert (result.status, result.entry.status) == ("invalid", "invalid")
    assert cause in result.notes[0]
    case = decode_entry(encode_entry(result.entry)).case
    with pytest.raises(FusionError):
        verify(case.program)
        call_types(case.program, case.calls[0])


def test_a_report_without_a_fusion_is_still_classified():
    result = only(f"TEST_F(Suite, Pads) {{\n  TensorView* tv0 = makeTensor(2);\n}}\n{ERROR}")
    assert (result.status, result.failure.file) == ("no-program", "tables.cpp")
    assert "C++ test" in result.notes[1]
    assert only(b"").status == "no-program"


@pytest.mark.parametrize("text", ['{\n  "version": 2,\n  "title": "cut', '{"version":1,"title":""}'])
def test_an_entry_is_sent_to_replay(text):
    result = only(text)
    assert result.status == "no-program"
    assert "an entry for `fusefuzz replay`" in result.notes[1]


@pytest.mark.parametrize(
    ("source", "shape", "strides", "offset", "values"),
    [
        ("torch.randn(0).as_strided((0, 3), (3, 1))", (0, 3), (3, 1), 0, ("normal", 0, 1)),
        ("torch.randn((9,)).as_strided((2, 2), (4, 1), 3)", (2, 2), (4, 1), 3, ("normal", 0, 1)),
        ("make_tensor(2, 3, dtype=torch.float32, device=d, noncontiguous=True)", (2, 3), (6, 2), 0, ("uniform", -9, 9)),
        ("torch.full((2, 3), -inf).T.contiguous()", (3, 2), (2, 1), 0, ("constant", -float("inf"), -float("inf"))),
        ("torch.arange(24).view(4, 6).float()[1:, ::2]", (3, 3), (6, 2), 6, ("arange", 0, 23)),
        ("torch.empty(2, 3).uniform_(1, 5)", (2, 3), (3, 1), 0, ("uniform", 1, 5)),
        ("torch.tensor([[1.0, 2], [3, 4]])", (2, 2), (2, 1), 0, ("arange", 1, 4)),
    ],
)
def test_ways_of_building_an_input(source, shape, strides, offset, values):
    result = only(fusion("fd.add_output(fd.ops.neg(fd.define_tensor([-1, -1])))", inputs=f"[{source}]"))
    (recipe,) = result.entry.case.calls[0]
    assert (recipe.shape, recipe.strides, recipe.offset, result.notes) == (shape, strides, offset, ())
    assert (recipe.values.kind, recipe.values.low, recipe.values.high) == values


def test_one_tensor_passed_twice():
    script = fusion("fd.add_output(fd.define_tensor([2]) + fd.define_tensor([2]))", inputs="[torch.ones(2)] * 2")
    assert case_of(script).calls[0][1] == SameAs(0)


def test_missing_inputs_get_sizes_that_suit_the_program():
    result = only(
        fusion(
            "x, y, z = fd.define_tensor([-1, -1]), fd.define_tensor([-1]), fd.define_tensor([-1, -1])",
            "wide = fd.ops.broadcast_in_dim(y, [7, 5], [1])",
            "fd.add_output(fd.ops.permute(x, [1, 0]) + wide)",
            "fd.add_output(fd.ops.reshape(z, [3, 11]))",
            inputs="[]",
        )
    )
    assert [recipe.shape for recipe in result.entry.case.calls[0]] == [(5, 7), (5,), (3, 11)]
    assert "missing inputs made from the declarations" in result.notes[0]


@pytest.mark.parametrize(
    ("index", "drawn", "expected"),
    [
        ("fd.ops.cast(fd.ops.pad(i, [1, 0]), DataType.Int32)", "-5, 50", (0, 3)),
        ("i + 2", "0, 10", (-2, 1)),
        ("i", "1, 3", (1, 2)),
    ],
)
def test_indices_are_regenerated_only_where_out_of_range(index, drawn, expected):
    script = fusion(
        "x, i = fd.define_tensor([4]), fd.define_tensor([6], dtype=DataType.Int)",
        f"fd.add_output(fd.ops.index_select(x, {index}, 0))",
        inputs=f"[torch.randn(4), torch.randint({drawn}, (6,))]",
    )
    values = case_of(script).calls[0][1].values
    assert (values.low, values.high) == expected


def test_nothing_is_executed(tmp_path):
    marker = tmp_path / "marker"
    result = only(f"import os\nopen({str(marker)!r}, 'w')\nos.mkdir({str(marker)!r})\n().__class__.__base__\n{SCRIPT}")
    assert result.status == "imported"
    assert not marker.exists()


def test_ten_thousand_ops():
    assert len(case_of(chain_script(10_000)).program.nodes) == 10_000


def test_a_timing_loop_is_sampled():
    result = only(SCRIPT.replace("fd.execute(inputs)", "for _ in range(10**9):\n    fd.execute(inputs)"))
    assert len(result.entry.case.calls) == 32
    assert "kept 32 calls" in result.notes[-1]


@pytest.mark.parametrize(
    "line",
    [
        "for _ in range(10**9): x = fd.ops.neg(x)",
        "x = fd.ops.reshape(x, [1] * 10**12)",
        "x = fd.ops.reshape(x, [4] + [1] * 70)",
        "x = fd.ops.add(x, 9**9**9)",
        "x = fd.ops.full([2**20, 2**20], 0.0, DataType.Float)",
        "y = fd.define_tensor([2**40], True)",
        f"x = {'fd.ops.neg(' * 150}x{')' * 150}",
        f"x = {'-' * 20_000}x",
        "f = lambda: f(); x = f()",
        "s = [1]\n    for _ in range(60): s = [s, s]\n    x = fd.ops.reshape(x, s)",
    ],
    ids=range(10),
)
def test_limits(line):
    result = only(fusion("x = fd.define_tensor([4])", line, "fd.add_output(x)"))
    assert result.status == "unsupported"
    assert "limit" in result.notes[0]


def test_a_file_past_the_limit():
    assert "limit of 16 MiB" in only(b" " * (MAX_REPORT_BYTES + 1)).notes[0]


@pytest.mark.parametrize(
    ("limit", "filler", "cause"),
    [("lines.MAX_LINES", "a\n", "more lines of text"), ("statements.MAX_TOKENS", "x = 1\n", "more names, numbers")],
)
def test_text_past_a_limit_is_refused_and_still_classified(limit, filler, cause, monkeypatch):
    monkeypatch.setattr(f"corpus.importer.{limit}", 1000)
    assert only("\n" * 5000 + PRINTED).line == 5009
    result = only(filler * 1001 + PRINTED)
    assert (result.status, result.failure.file) == ("unsupported", "tables.cpp")
    assert cause in result.notes[0] and "limit of 1,000" in result.notes[0]


def test_damaged_reports_give_only_results():
    statuses = set()
    for data in mutants(seed=0, count=400):
        for result in import_report(data):
            statuses.add(result.status)
            assert result.notes or result.status == "imported"
            if result.entry is not None:
                case = decode_entry(encode_entry(result.entry)).case
                assert result.status == "invalid" or call_types(case.program, case.calls[0])
    assert statuses >= {"imported", "invalid", "unsupported", "truncated"}


def test_a_script_without_its_head_is_not_lost_in_a_thread():
    results = import_report((PRINTED + SCRIPT[SCRIPT.index("    T4 =") : SCRIPT.index("with F")]).encode())
    assert [result.status for result in results] == ["imported", "truncated"]


def test_inputs_that_are_cut_off_are_made_and_noted():
    result = only(SCRIPT[: SCRIPT.index("torch.randint") + 17])
    assert result.status == "imported"
    assert "line 20: cannot read `inputs = [`: it is cut off" in result.notes[0]


@pytest.mark.parametrize("piece", ["\\'", "(", "()", "fd.execute() ", "a", "def f(fd", "`", "<p ", "1 "])
def test_long_lines_do_not_stall(piece):
    assert import_report(f"{SCRIPT}\n{piece * 30_000}\n".encode())[0].status == "imported"
