"""Findings that probably share a cause, by the evidence in their entries. docs/nightly.md gives the rules."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fuzz.campaign.ledger import Finding, severity


@dataclass(eq=False)
class Group:
    """Its smallest finding comes first."""

    findings: list[Finding]
    reasons: dict[Finding, str] = field(default_factory=dict)  # why each of the others is in it

    @property
    def first(self) -> Finding:
        return self.findings[0]


def grouped(findings: Iterable[Finding]) -> list[Group]:
    return [Group([each]) for each in sorted(findings, key=severity)]
