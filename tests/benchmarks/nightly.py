"""Is a run with --known red exactly when there is news?

python -m tests.benchmarks.nightly [--cases 400] [--workers 1]

Two made-up compilers each have six bugs, which a first campaign makes known. Then 30 more are planted one at a time,
half of them sharing an op or an error's wrapper with a known one; and ten runs have no new bug. Each has its own seed.
A run with a new bug ends at its first news, and may take five times the cases, since some bugs are seldom reached.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path

from corpus.recipes import make_inputs
from corpus.store import read_entry
from fuzz.cli import main as fusefuzz
from tests.campaign.bugs import is_triggered

OPS = "neg,abs,tanh,exp,add,mul,remainder,pad,slice,permute,cat,sum,max,cumsum"
# The known bugs, the new ones that share something with them, and the other new ones.
COMPILERS = [
    (
        [
            ("remainder if large", "wrong"),
            ("pad>sum", "wrong"),
            ("tanh if Half", "wrong"),
            ("cat>slice", "chained no loop order fits"),
            ("cumsum if Int", "quoted a scan lacks its identity"),
            ("max if gapped", "assert Stride of a reduced axis is unknown"),
        ],
        [
            ("remainder if Int", "wrong"),
            ("remainder>add", "wrong"),
            ("pad>max", "wrong"),
            ("sum if Double", "wrong"),
            ("tanh if gapped", "wrong"),
            ("permute>add", "chained the tile is too wide"),
            ("exp if Double", "quoted no such intrinsic"),
            ("slice>mul", "assert Offset was not hoisted"),
        ],
        [
            ("abs", "wrong"),
            ("exp if Half", "wrong"),
            ("permute>neg", "wrong"),
            ("mul>add", "wrong"),
            ("neg if Int", "plain cannot negate an index"),
            ("add if gapped", "wrong"),
            ("mul>exp", "handled register file is full"),
        ],
    ),
    (
        [
            ("exp if large", "wrong"),
            ("slice>cat", "wrong"),
            ("sum if Half", "wrong"),
            ("permute if gapped", "wrong"),
            ("pad>pad", "handled two predicates clash"),
            ("abs>max", "chained a max lacks its start"),
        ],
        [
            ("exp>mul", "wrong"),
            ("cat>slice", "wrong"),
            ("sum if Int", "wrong"),
            ("max if Half", "wrong"),
            ("permute>sum", "plain the layout was lost"),
            ("tanh>add", "handled a temporary is out of scope"),
            ("cumsum if Double", "chained a block scan needs floats"),
        ],
        [
            ("tanh", "wrong"),
            ("remainder if Double", "wrong"),
            ("add>cumsum", "wrong"),
            ("neg>add", "wrong"),
            ("mul if gapped", "wrong"),
            ("add>mul", "assert Expected a fused multiply"),
            ("neg if Half", "quoted no conversion exists"),
            ("remainder>mul", "plain the divisor is not simplified"),
        ],
    ),
]


def run(bugs, out, seed, *options):
    os.environ["BUGS"] = json.dumps(bugs)
    command = ["run", "--target", "tests.campaign.bugs", "--device", "cpu", "--json", "--out", out, "--seed", seed]
    command += ["--ops", OPS, "--dtypes", "float,half,double,int", "--max-ops", 10, "--max-elements", 64, *options]
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            fusefuzz(list(map(str, command)))
        except SystemExit as stop:
            return stop.code, json.loads(printed.getvalue())


def shows(bug, case):
    """A run that is red for another reason does not count."""
    return any(is_triggered(bug[0], case.program, make_inputs(call, "cpu", case.program)) for call in case.calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", type=int, default=400, help="of a nightly run; the first campaign has three times that"
    )
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    red = {"shares": [], "apart": [], "quiet": []}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (old, sharing, apart) in enumerate(COMPILERS):
            known = Path(scratch, f"known-{number}")
            _, first = run(old, known, number, "--cases", 3 * arguments.cases, "--workers", arguments.workers)
            print(f"known: {len(first['findings'])} findings in {len(first['groups'])} groups", flush=True)
            nights = [*(("quiet", None) for _ in range(5)), *(("shares", bug) for bug in sharing)]
            for seed, (sort, bug) in enumerate([*nights, *(("apart", bug) for bug in apart)], 100 * number + 100):
                options = ["--cases", arguments.cases * (5 if bug else 1), "--max-findings", 1]
                options += ["--workers", arguments.workers, "--known", known / "entries"]
                status, result = run([*old, *filter(None, [bug])], Path(scratch, str(seed)), seed, *options)
                news = [each for each in result["groups"] if each["news"]]
                cases = [read_entry(path).case for each in news for path in each["entries"]]
                red[sort].append(status == 1 and (bug is None or any(shows(bug, case) for case in cases)))
                news = [each["group"] for each in news]
                hits = sum(each["hits"] for each in result["known"])
                print(
                    f"{sort:6} {bug!s:55} exit {status}, {result['cases']} cases, {hits} known hits: {news}",
                    flush=True,
                )
    print("; ".join(f"{sort}: {sum(each)} of {len(each)} red" for sort, each in red.items()))


if __name__ == "__main__":
    main()
