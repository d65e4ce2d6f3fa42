"""JUnit XML, which CI services show as a list of tests."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from corpus.store import write_atomically
from fuzz.wording import printable

Result = Literal["passed", "failure", "error", "skipped"]


class JunitCase(NamedTuple):
    name: str
    result: Result
    message: str = ""
    text: str = ""


def write_junit(path: Path, suite: str, cases: Sequence[JunitCase], seconds: float | None = None) -> None:
    counts = Counter(case.result for case in cases)
    totals = {
        "tests": len(cases),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    root = Element("testsuites")
    parent = SubElement(
        root, "testsuite", {name: str(number) for name, number in totals.items()}, name=printable(suite)
    )
    if seconds is not None:
        parent.set("time", f"{seconds:.3f}")
    for case in cases:
        element = SubElement(parent, "testcase", classname=printable(suite), name=printable(case.name))
        if case.result != "passed":
            SubElement(element, case.result, message=printable(case.message)).text = printable(case.text)
    indent(root)
    write_atomically(path, tostring(root, "utf-8", xml_declaration=True) + b"\n")
