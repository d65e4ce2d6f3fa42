"""Sample reports of our own writing, and what the triage tests and benchmark share."""

import contextlib
import io
import random
import re
import warnings
from pathlib import Path

from corpus.importer import import_report

SAMPLES = Path(__file__).parent / "samples"


def sample(name):
    return (SAMPLES / name).read_text()


def only(text):
    (result,) = import_report(text if isinstance(text, bytes) else text.encode())
    return result


def case_of(text):
    result = only(text)
    assert result.status == "imported", result.notes
    return result.entry.case


def run_script(text):
    """Runs a repro that fusefuzz printed, and gives its globals."""
    names = {}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(text, "repro.py", "exec"), names)
    return names


def round_trip_difference(case, script):
    """How `case` differs after importing `script`; None if it is the same."""
    results = import_report(script.encode())
    if [(result.status, result.notes) for result in results] != [("imported", ())]:
        return str([(result.status, result.notes) for result in results])
    back = results[0].entry.case
    parts = {
        "program": back.program.renumbered() == case.program.renumbered(),
        "recipes": repr(back.calls) == repr(case.calls),  # by spelling, so that NaN equals itself
        "options": back.options == case.options,
    }
    return next((name for name, same in parts.items() if not same), None)


def chain_script(ops):
    body = "".join(f"    T{number + 1} = fd.ops.add(T{number}, T0)\n" for number in range(ops))
    return (
        "def fusion(fd):\n    T0 = fd.define_tensor(shape=[4], contiguity=[True], dtype=DataType.Float)\n"
        f"{body}    fd.add_output(T{ops})\n"
    )


_WORDS = (
    "0", "1", "-1", "2**70", "10**9", "1e999", "-0.5", "None", "True", "[]", "()", "{}", "[[1]]", "'x'", "b''", "1j",
    "fd", "T0", "torch", "inputs", "range(5)", "range(10**30)", "DataType.Bool", "DataType.Null", "torch.int8",
    "DataType.ComplexFloat", "lambda: fd", "*inputs", "...", "fd.ops", "slice(2)", "[T0, T0]", "float('nan')",
    "def", "for", "if", "else:", "return", "while True:", "(", ")", "[", "]", ",", ":", "=", "\n", '"""', "\\", "#",
)  # fmt: skip


def mutants(seed, count):
    """The samples, damaged by line, by word and by byte."""
    rng = random.Random(seed)
    texts = [path.read_text() for path in sorted(SAMPLES.iterdir())]
    for _ in range(count):
        text = rng.choice(texts)
        for _ in range(rng.randint(1, 3)):
            lines, words = text.split("\n"), re.split(r"(\w+)", text)
            line, way = rng.randrange(len(lines)), rng.random()
            if way < 0.65 and len(words) > 1:
                numbers = [at for at, word in enumerate(words) if word.isdigit()]
                at = rng.choice(numbers) if numbers and way < 0.25 else rng.randrange(1, len(words), 2)
                words[at] = rng.choice(_WORDS if rng.random() < 0.6 else words[1::2])
                text = "".join(words)
                continue
            donor = rng.choice(rng.choice(texts).split("\n"))
            cut = lines[line][: rng.randint(0, len(lines[line]))]
            lines[line : line + 1] = rng.choice([[], [lines[line]] * 2, [donor, lines[line]], [cut], [f" {cut}"]])
            text = "\n".join(lines)
        data = bytearray(text.encode(rng.choice(["utf-8"] * 9 + ["utf-16"])))
        if data and rng.random() < 0.1:
            data[rng.randrange(len(data))] = rng.randrange(256)
        yield bytes(data)
