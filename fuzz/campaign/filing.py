"""Keeps the findings and their entries in step. An entry is written before the ledger names it, and removed after."""

from collections.abc import Callable
from dataclasses import replace

from corpus.entry import Entry, Mark
from corpus.store import write_entry
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import KEPT_SAMPLES, Finding, Ledger, Suspect
from fuzz.campaign.repeats import contained_patterns, free_signature, remember, same_finding
from fuzz.languages import language_of, op_names, outline_of, with_failure
from fuzz.languages.outline import Outline
from fuzz.layout import BACKLOG, ENTRIES, SAMPLES
from fuzz.minimize.patterns import pattern_of
from oracles.failures import Failure

_TELLING_OPS = 6  # a program this small may name a finding even if minimizing was cut short
_KEPT_UNMINIMIZED = 100  # cases for one symptom


class Filing:
    """`announce` hears of new findings, and `new` lists them."""

    def __init__(self, ledger: Ledger, folder: Folder, announce: Callable[[Finding], None]) -> None:
        self._ledger, self._folder, self._announce = ledger, folder, announce
        self.new: list[Finding] = []

    def admit(self, index: int, entry: Entry, failure: Failure, wait: bool) -> None:
        """Saves a failing case: as a finding, if its signature cannot change. The caller saves the ledger."""
        signed = failure.names_cause or not wait
        repeated = self._ledger.finding(failure.symptom) if failure.names_cause else None
        name = free_signature(self._ledger, failure.symptom) if signed and not repeated else failure.symptom
        entry = with_failure(entry, failure, name)
        suspect = Suspect(
            index=index,
            seconds=self._ledger.tally.seconds,
            entry=self._folder.save_entry(entry, ENTRIES if signed and not repeated else BACKLOG),
            kind=failure.kind,
            symptom=failure.symptom,
            names_cause=failure.names_cause,
            ops=op_names(entry.case),
        )
        if repeated:
            repeated.hit(index)
        elif signed:
            self._open(suspect, entry, suspect.entry)
        if wait:
            self._ledger.backlog.append(suspect)

    def keep_sample(self, finding: Finding, entry: Entry) -> None:
        """Of a hit, as it was generated, so that anyone can check that it is what it was taken for."""
        if len(finding.samples) < KEPT_SAMPLES and finding in self._ledger.known:
            finding.samples.append(self._folder.save_entry(entry, SAMPLES))

    def keep_unminimized(self, finding: Finding, entry: Entry) -> None:
        """A hit that is not going to be minimized, and so may be another bug."""
        if finding.hits < _KEPT_UNMINIMIZED:
            self._folder.save_entry(entry, BACKLOG)

    def file_repeat(self, suspect: Suspect, entry: Entry, finding: Finding) -> None:
        finding.hit(suspect.index)
        self.keep_sample(finding, entry)
        self._hand_on(self._mark_on(suspect, entry), finding)
        self.drop(suspect)

    def drop(self, suspect: Suspect) -> None:
        self._commit([suspect.entry, *self._withdraw(suspect)])

    def repeated(self, suspect: Suspect, entry: Entry, minimized: bool) -> Finding | None:
        """The finding that `entry`, the best form of a failure without a cause, would count toward.

        Not one of a bare symptom: its pattern would be the whole program, and each cut would take off a single op.
        """
        if (signature := _signature(suspect, entry, minimized)) == suspect.symptom:
            return None
        finding = same_finding(self._ledger, suspect.symptom, signature, _tested(entry))
        return None if finding and finding.signature == suspect.counted_as else finding

    def file(self, suspect: Suspect, entry: Entry, minimized: bool, again: bool = False) -> Finding | None:
        """Counts `entry`, the best form of `suspect`, toward a finding. With `again`, minimizing will go on.

        A case that is to go on and looks like an earlier finding waits for its tests, and is not counted.
        """
        if suspect.names_cause:
            return self._file_named(suspect, entry, minimized, again)
        if again and (
            self.repeated(suspect, entry, minimized)
            or (not suspect.counted_as and contained_patterns(self._ledger, suspect.symptom, outline_of(entry.case)))
        ):
            return None
        return self._file_causeless(suspect, entry, minimized, again)

    def _file_named(self, suspect: Suspect, entry: Entry, minimized: bool, again: bool) -> Finding | None:
        stale = [suspect.entry, *self._withdraw(suspect)]
        finding = self._ledger.finding(suspect.symptom)
        if finding and (finding.entry == suspect.entry or self._would_improve(finding, entry, minimized)):
            stale.append(self._improve(finding, entry, minimized))
            if again:
                self._ledger.backlog.append(replace(suspect, entry=finding.entry, ops=op_names(entry.case)))
        self._commit(stale)
        return finding

    def _file_causeless(self, suspect: Suspect, entry: Entry, minimized: bool, again: bool) -> Finding:
        entry = replace(entry, mark=self._mark_on(suspect, entry))
        stale = [suspect.entry, *self._withdraw(suspect)]
        ops = op_names(entry.case)
        name = _signature(suspect, entry, minimized)
        telling, finding = name != suspect.symptom, same_finding(self._ledger, suspect.symptom, name, _tested(entry))
        entry = replace(entry, signature=finding.signature if finding else free_signature(self._ledger, name))
        if finding:
            finding.hit(suspect.index)
            if not (telling or again) and finding.hits <= _KEPT_UNMINIMIZED:
                del stale[0]  # it may be another bug, so its case stays where it is
            elif telling and self._would_improve(finding, entry, minimized):
                stale.append(self._improve(finding, entry, minimized))
            elif telling:
                self._hand_on(entry.mark, finding)
        else:
            finding = self._open(suspect, entry, self._folder.save_entry(entry, ENTRIES), minimized)
        if again:
            waiting = self._folder.save_entry(entry, BACKLOG)
            self._ledger.backlog.append(replace(suspect, entry=waiting, ops=ops, counted_as=entry.signature))
        elif telling:
            remember(finding, pattern_of(entry.case, entry.cures))
        self._commit(stale)
        return finding

    def _mark_on(self, suspect: Suspect, entry: Entry) -> Mark | None:
        """What was decided about this very case, while its finding was provisional."""
        provisional = self._ledger.finding(suspect.counted_as)
        filed = provisional and self._folder.read_entry(provisional.entry, provisional.ops)
        return filed.mark if filed and filed.origin.get("case") == entry.origin.get("case") else entry.mark

    def _hand_on(self, mark: Mark | None, finding: Finding) -> None:
        if mark is None or finding not in self._ledger.findings:
            return
        if (entry := self._folder.read_entry(finding.entry, finding.ops)) and entry.mark is None:
            write_entry(replace(entry, mark=mark), self._folder.path / finding.entry)

    def _withdraw(self, suspect: Suspect) -> list[str]:
        """Takes `suspect` off the backlog, with its provisional hit. Returns the entry of a finding that this ends."""
        self._ledger.backlog.remove(suspect)
        if (provisional := self._ledger.finding(suspect.counted_as)) is not None:
            provisional.hits = max(provisional.hits - 1, 0)
            if not provisional.hits and provisional in self._ledger.findings:
                self._ledger.findings.remove(provisional)
                return [provisional.entry]
        return []

    def _commit(self, stale: list[str]) -> None:
        self._folder.save(self._ledger)
        for name in set(stale).difference(self._ledger.entries):
            self._folder.remove_entry(name)

    def _open(self, suspect: Suspect, entry: Entry, path: str, minimized: bool = False) -> Finding:
        finding = Finding(
            signature=entry.signature or suspect.symptom,
            kind=suspect.kind,
            symptom=suspect.symptom,
            message=entry.message,
            entry=path,
            ops=len(op_names(entry.case)),
            first_case=suspect.index,
            first_seconds=suspect.seconds,
            minimized=minimized,
            notes=list(entry.notes),
            names_cause=suspect.names_cause,
        )
        self._ledger.findings.append(finding)
        self.new.append(finding)
        self._announce(finding)
        return finding

    def _would_improve(self, finding: Finding, entry: Entry, minimized: bool) -> bool:
        smaller = (not minimized, len(op_names(entry.case))) < (not finding.minimized, finding.ops)
        return smaller and finding in self._ledger.findings  # a known one's entry is not this campaign's to change

    def _improve(self, finding: Finding, entry: Entry, minimized: bool) -> str:
        """Makes `entry` the finding's own. Returns the one that it had."""
        if earlier := self._folder.read_entry(finding.entry, finding.ops):
            entry = replace(entry, mark=earlier.mark or entry.mark)
        before, finding.entry = finding.entry, self._folder.save_entry(entry, ENTRIES)
        finding.message, finding.ops, finding.minimized = entry.message, len(op_names(entry.case)), minimized
        finding.notes = list(entry.notes)
        return before


def _tested(entry: Entry) -> Outline | None:
    return None if entry.cures is None else pattern_of(entry.case, entry.cures)


def _signature(suspect: Suspect, entry: Entry, minimized: bool) -> str:
    """Of a failure without a cause. It is the bare symptom, unless what is left of the program is telling."""
    telling = minimized or ("ops_before" in entry.origin and len(op_names(entry.case)) <= _TELLING_OPS)
    failure = Failure(suspect.kind, suspect.symptom, names_cause=False)
    return language_of(entry.case).signature(failure, entry.case) if telling else suspect.symptom
