"""Whether reading an entry or a campaign's folder stays within a cap on memory and time, whatever it holds.

python -m tests.benchmarks.entry_limits [CONTENT...]

Each kind of content is read at a usual size, at ten times that, just under its limit, and at ten times its limit, in
a forked process under RLIMIT_AS and RLIMIT_CPU. An entry is read and verified, as every command does before using it.
The status is 1 if a cap was hit, or if a file was refused below its limit or taken above it.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import psutil
from rich import filesize

from corpus.encoding import encode_entry
from corpus.entry import Entry
from corpus.fusion.decoding import MAX_ITEMS
from corpus.fusion.validity import MAX_AXES
from corpus.jsontext import MAX_FILE_BYTES, MAX_VALUES
from fuzz.campaign.files import MAX_LINES
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, Settings
from fuzz.errors import UsageError
from fuzz.sources import load
from tests.campaign.helpers import chain

CAP_BYTES, CAP_SECONDS = 768 * 2**20, 60
ENTRY = json.dumps(json.loads(encode_entry(Entry(chain("neg")))), separators=(",", ":"))
OP = '{"results":["v1"],"op":"neg","args":{"arg":"v0"}}'


def fill(path, template, marker, pieces):
    """Writes `pieces` after `marker`. Past twice the limit on size, a hole stands for the rest, which nothing reads."""
    before, _, after = template.partition(marker)
    with open(path, "w", encoding="utf-8") as file:
        size = file.write(before + marker)
        for piece in pieces:
            if (size := size + file.write(piece)) > 2 * MAX_FILE_BYTES:
                file.truncate(10 * MAX_FILE_BYTES)
                return
        file.write(after)


def repeated(piece, number):
    yield from [piece * 1000] * (number // 1000)
    yield piece * (number % 1000)


def entry(marker, pieces, template=ENTRY):
    return lambda folder, number: fill(folder / "entry.json", template, marker, pieces(number))


def in_origin(piece):
    return entry('"x":[', lambda n: repeated(piece, n), ENTRY.replace('"origin":{}', '"origin":{"x":[0]}'))


def ops(number):
    return (f',{{"results":["v{at + 1}"],"op":"neg","args":{{"arg":"v{at}"}}}}' for at in range(1, number))


def lists(number):
    """Ops of a thousand operands each."""
    operands = '"v0",' * 999 + '"v1"'
    return (f',{{"results":["v{at + 2}"],"op":"cat","args":{{"tensors":[{operands}]}}}}' for at in range(number))


def calls(folder, number):
    """Of a program of a thousand ops, each call with another size."""
    recipe = '[{{"dtype":"Float","shape":[{}],"strides":[1],"values":{{"kind":"integers"}}}}],'
    template = ENTRY.replace(OP, OP + "".join(ops(1000)))
    fill(folder / "entry.json", template, '"calls":[', (recipe.format(5 + at) for at in range(number - 1)))


def writes(folder, number):
    """Inputs that are each written in place, as an optimizer's are."""
    document = json.loads(ENTRY)
    [spec], [[recipe]] = document["program"]["inputs"], document["calls"]
    names = [f"v{at}" for at in range(number)]
    outputs = [{"value": name, "alias_input": name} for name in names]
    document["program"] = {"inputs": [spec | {"name": name} for name in names], "ops": [], "outputs": outputs}
    (folder / "entry.json").write_text(json.dumps(document | {"calls": [[recipe] * number]}))


def campaign(name, marker, pieces):
    def write(folder, number):
        Folder(folder).save(Ledger(settings=Settings(seed=1), features={"op:neg": 1}))
        fill(folder / name, (folder / name).read_text() if marker else "", marker or "\n", pieces(number))

    return write


def features(number):
    return (f'"{at}":1,' for at in range(number))


def records(number):
    return (f'{{"index":{at},"features":{json.dumps([f"op:{n}" for n in range(60)])}}}\n' for at in range(number))


# What writes a file with so many of something, how many are usual, and how many reach a limit.
CONTENTS = {
    "ops": (entry(OP, ops), 20, MAX_ITEMS),
    "operand lists": (entry(OP, lists), 1, MAX_AXES // 1001),
    "calls": (calls, 2, MAX_AXES // 2000),
    "written inputs": (writes, 10, MAX_VALUES // 42),
    "empty objects": (in_origin("{},"), 1000, MAX_VALUES // 2),
    "nesting": (in_origin("[" * 28 + "0" + "]" * 28 + ","), 40, MAX_VALUES // 29),
    "huge numbers": (in_origin("9" * 399 + ","), 5, MAX_FILE_BYTES // 400),
    "a long string": (entry('"message":"', lambda n: ["🙂", *repeated(",", n)]), 2000, MAX_FILE_BYTES),
    "lines of text": (
        entry('"details":[', lambda n: [*repeated('"a line of text",', n), '""']),
        100,
        MAX_FILE_BYTES // 17,
    ),
    "campaign.json": (campaign("campaign.json", '"features": {', features), 5000, MAX_VALUES // 2),
    "journal": (campaign("journal.jsonl", "", records), 300, MAX_LINES),
}


def is_taken(folder):
    if (folder / "entry.json").exists():
        return load(folder / "entry.json")[0].error is None
    warnings = []
    try:
        Folder(folder, warnings.append).read_ledger()
    except UsageError:
        return False
    return not warnings


def in_child(work):
    """What `work` returns; None if the process did not live to say."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return json.loads(said or "null")


def measure(folder):
    before, started = psutil.Process().memory_info(), time.process_time()
    resource.setrlimit(resource.RLIMIT_AS, (before.vms + CAP_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS,) * 2)
    taken = is_taken(folder)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before.rss
    return taken, time.process_time() - started, max(grown, 0)


def cell(write, number, wanted):
    """The figures, and whether all went as it should."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_child(lambda: write(folder, number))
        size = max(path.stat().st_size for path in folder.iterdir() if path.is_file())
        if (result := in_child(lambda: measure(folder))) is None:
            return f"{filesize.decimal(size)}: OVER A CAP", False
    taken, seconds, grown = result
    return (
        f"{filesize.decimal(size)}: {'' if taken else 'refused, '}{seconds:.2f} s, {grown / 2**20:.0f} MiB",
        taken == wanted,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contents", nargs="*", metavar="CONTENT", help=f"some of: {', '.join(CONTENTS)}")
    print("| Content | Usual | Ten times that | Just under the limit | Ten times the limit |\n|---|---|---|---|---|")
    held = True
    for name in parser.parse_args().contents or CONTENTS:
        write, usual, limit = CONTENTS[name]
        cells = [cell(write, number, number < limit) for number in (usual, 10 * usual, limit * 99 // 100, 10 * limit)]
        print(f"| {name} | {' | '.join(text for text, _ in cells)} |", flush=True)
        held &= all(right for _, right in cells)
    raise SystemExit(0 if held else 1)


if __name__ == "__main__":
    main()
