"""What a campaign remembers. These classes are a stored format: add fields with defaults, and rename none."""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Annotated, Any

from corpus.entry import Mark
from corpus.formats import FUSION, known_language
from corpus.schema import between, expected, short_text
from fuzz.languages import LANGUAGES, Case, Limits, Mix
from fuzz.languages.base import Language
from fuzz.languages.outline import Outline
from fuzz.workers.worker import DISK_FULL

_FIRST_EPOCH_CASES = 64
_MAX_REASONS = 100  # for skipping: a target's may differ from case to case. A full disk is always told apart.
_MOMENTS = 200  # the timeline holds about this many, and never twice as many
MAX_SHARDS = 10_000
KEPT_SAMPLES = 3  # of the hits on one known finding
_MAX_UNFINISHED = 50_000  # no more cases are in flight than there are workers

# What a stored number may be. The bounds are years past any campaign, and keep what is computed from them finite.
Count = Annotated[int, between(0, 10**11)]
Amount = Annotated[float, between(0.0, 1e11)]
Share = Annotated[float, between(0.0, 1.0)]
Name = Annotated[str, short_text]

# A silent wrong answer is worse than any loud failure.
SEVERITY = (
    "wrong-result", "device-fault", "crash", "hang", "compile-error", "internal-assert", "exception", "rejected",
    "slow",
)  # fmt: skip
_SILENT_KINDS = ("wrong-result", "device-fault", "crash", "hang", "slow")


def epoch_of(index: int) -> int:
    """Cases of one epoch share a steering snapshot. Epochs grow by half, so that a night takes a few dozen."""
    epoch, end = 0, _FIRST_EPOCH_CASES
    while index >= end:
        epoch, end = epoch + 1, end + max(_FIRST_EPOCH_CASES, end // 2)
    return epoch


@dataclass(frozen=True)
class Shard:
    number: Count
    of: Annotated[int, between(1, MAX_SHARDS)]

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides the cases. None leaves a limit at the grammar's default, and means the shipped corpus."""

    seed: Annotated[int, between(0, 2**64 - 1)]
    target: Name = "fuser"
    languages: list[Annotated[str, known_language]] = field(default_factory=lambda: [FUSION])
    ops: list[Name] | None = None  # words of `--ops`: each language takes those that it knows
    dtypes: list[Name] | None = None
    min_ops: int | None = None
    max_ops: int | None = None
    max_elements: int | None = None
    corpus: list[Name] | None = None
    known: list[Name] | None = None
    config: dict[str, Any] | None = None
    shard: Shard | None = None
    steering: bool = True
    speed: bool = False

    def case_number(self, index: int) -> int:
        """Among the seed's cases, that of this campaign's case `index`."""
        return index * self.shard.of + self.shard.number if self.shard else index

    def limits(self) -> Mix:
        """Raises ValueError."""
        if not self.languages:
            raise ValueError("languages: expected at least one, got none")
        return Mix({name: self.limits_of(name) for name in self.languages})

    def limits_of(self, name: str) -> Limits:
        language = LANGUAGES[name]
        ops = [op for word in self.ops or () for op in language.op_words.get(word, ())]
        if self.ops is not None and not ops:
            raise ValueError(f"ops: expected an op of the {name} language, got {', '.join(self.ops):.200}")
        chosen: dict[str, Any] = {
            "ops": ops or None,
            "dtypes": self.dtypes,
            "min_ops": self.min_ops,
            "max_ops": self.max_ops,
            "max_elements": self.max_elements,
            "huge": self.max_elements is None,
            "config": self.config,
            "timed": self.speed or None,
        }
        return language.limits(**{name: value for name, value in chosen.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class Record:
    """One finished case."""

    index: Count
    features: list[str] = field(default_factory=list)
    skipped: str | None = None
    decided: Share | None = None
    hit: str | None = None  # the signature of a finding that was already known
    presumed: bool = False  # matched to it without a test, as the first release did


@dataclass(kw_only=True)
class Tally:
    cases: Count = 0
    seconds: Amount = 0.0
    skipped: dict[str, Count] = field(default_factory=dict)  # by reason
    judged: Count = 0
    decided_sum: Amount = 0.0
    attempts: Count = 0  # runs made to minimize

    def add(self, record: Record) -> None:
        self.cases += 1
        if (reason := record.skipped) is not None:
            if len(self.skipped) >= _MAX_REASONS and reason not in (*self.skipped, DISK_FULL):
                reason = "other reasons"
            self.skipped[reason] = self.skipped.get(reason, 0) + 1
        if record.decided is not None:
            self.judged += 1
            self.decided_sum += record.decided

    @property
    def decided(self) -> float | None:
        return self.decided_sum / self.judged if self.judged else None


@dataclass(kw_only=True, eq=False)
class Finding:
    signature: str
    kind: str
    symptom: str
    message: str
    entry: Name  # relative to the campaign's folder; a known finding's is absolute
    ops: Count
    first_case: Count
    first_seconds: Amount  # into the campaign
    hits: Count = 1
    presumed: Count = 0  # of the hits, those that the first release counted without a test
    minimized: bool = False
    outlines: list[Outline] = field(default_factory=list)  # the pattern of each minimal program seen
    notes: list[str] = field(default_factory=list)  # its entry's
    samples: list[Name] = field(default_factory=list)  # of a known finding's hits
    place: str | None = None  # the file and the function of its assert
    mark: Mark | None = None
    names_cause: bool = False  # as a crash may, by an uncaught exception

    @property
    def is_bare(self) -> bool:
        """Whether it is signed by a symptom that any bug may have, as it was never minimized."""
        return self.kind in _SILENT_KINDS and not (self.names_cause or self.minimized) and "(" not in self.signature

    @property
    def has_untested_hits(self) -> bool:
        """Any of them may be another bug than its entry's, so no decision on that entry covers them."""
        return self.is_bare and self.hits > 1

    def hit(self, index: int, presumed: bool = False) -> None:
        self.first_case = min(self.first_case, index) if self.hits else index
        self.hits += 1
        self.presumed += presumed


def severity(finding: Finding) -> int:
    """Less is worse."""
    return SEVERITY.index(finding.kind) if finding.kind in SEVERITY else len(SEVERITY)


@dataclass(frozen=True, kw_only=True)
class Suspect:
    """A failing case that waits to be minimized. If its failure names its cause, it is a finding already."""

    index: Count
    seconds: Amount
    entry: Name
    kind: str
    symptom: str
    names_cause: bool
    ops: list[str]
    counted_as: str | None = None  # the signature that it was given for the time being, when a campaign stopped


@dataclass(kw_only=True)
class Incident:
    """What is worth a look but is no finding: a fault of fusefuzz itself, or a failure that did not recur."""

    summary: str
    first_case: Count
    entry: Name | None
    hits: Count = 1


@dataclass(frozen=True)
class Moment:
    """The campaign's totals at one time."""

    seconds: Amount
    cases: Count
    attempts: Count
    features: Count


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What the latest invocation ran on."""

    date: str
    workers: Count
    timeout: Annotated[float, between(0.0, sys.float_info.max)]
    environment: dict[str, str]
    ops: list[str]  # that the settings and the target allow
    dtypes: list[str]


@dataclass(kw_only=True)
class Ledger:
    settings: Settings
    tally: Tally = field(default_factory=Tally)
    next_index: Count = 0
    unfinished: list[Count] = field(default_factory=list)  # below `next_index`, in order
    findings: list[Finding] = field(default_factory=list)
    backlog: list[Suspect] = field(default_factory=list)
    faults: list[Incident] = field(default_factory=list)
    unconfirmed: list[Incident] = field(default_factory=list)
    features: dict[str, Count] = field(default_factory=dict)
    recent_features: dict[str, dict[str, Count]] = field(default_factory=dict)  # those of the last epochs, by epoch
    known: list[Finding] = field(default_factory=list)  # from elsewhere, hit or not
    timeline: list[Moment] = field(default_factory=list)
    conditions: Conditions | None = None
    merged: bool = False  # made by `merge`, and so not to be resumed

    def __post_init__(self) -> None:
        self.unfinished = sorted(set(self.unfinished))
        if len(self.unfinished) > _MAX_UNFINISHED or max(self.unfinished, default=-1) >= self.next_index:
            expected(f"at most {_MAX_UNFINISHED:,} cases, all before next_index", self.unfinished, "unfinished")
        for key in self.recent_features:
            if not (key.isdecimal() and len(key) <= 3):
                expected("the number of an epoch as each key", key, "recent_features")

    @property
    def languages(self) -> list[Language[Case, Limits]]:
        return [LANGUAGES[name] for name in self.settings.languages]

    @property
    def untested(self) -> list[Suspect]:
        """The failing cases that are counted toward no finding yet."""
        return [suspect for suspect in self.backlog if not (suspect.names_cause or suspect.counted_as)]

    @property
    def news(self) -> list[Finding]:
        """The findings that are not known from elsewhere."""
        known = {finding.signature for finding in self.known}
        return [finding for finding in self.findings if finding.signature not in known]

    @property
    def known_hits(self) -> list[Finding]:
        """The known findings that were hit, here or before they were known, commonest first."""
        own = {finding.signature: finding for finding in self.findings}
        hit = (own.get(known.signature, known) for known in self.known)
        return sorted((finding for finding in hit if finding.hits), key=lambda finding: -finding.hits)

    @property
    def entries(self) -> list[str]:
        """Those of the findings and of the waiting cases."""
        return [finding.entry for finding in self.findings] + [suspect.entry for suspect in self.backlog]

    def is_known(self, finding: Finding) -> bool:
        return any(known.signature == finding.signature for known in self.known)

    def indices_to_run(self) -> Iterator[int]:
        return chain(list(self.unfinished), count(self.next_index))

    def finding(self, signature: str | None) -> Finding | None:
        return next((each for each in chain(self.findings, self.known) if each.signature == signature), None)

    def forget(self, findings: Iterable[Finding]) -> None:
        """With the waiting cases that were counted as one of them."""
        gone = set(findings)
        self.findings = [finding for finding in self.findings if finding not in gone]
        left = {None, *(finding.signature for finding in chain(self.findings, self.known))}
        self.backlog = [suspect for suspect in self.backlog if suspect.counted_as in left]

    def mark_time(self) -> None:
        """Adds the present to the timeline, if that is due."""
        tally, gap = self.tally, max(1, self.tally.seconds / _MOMENTS)
        if tally.seconds - (self.timeline[-1].seconds if self.timeline else 0) >= gap:
            self.timeline.append(Moment(round(tally.seconds, 2), tally.cases, tally.attempts, len(self.features)))
        if len(self.timeline) >= 2 * _MOMENTS:
            self.timeline = list({moment.seconds // gap: moment for moment in self.timeline}.values())

    def add(self, record: Record) -> None:
        """Counts a case, unless it has been counted: a journal may be read twice."""
        place = bisect_left(self.unfinished, record.index)
        if record.index >= self.next_index:
            if len(self.unfinished) + record.index - self.next_index > _MAX_UNFINISHED:
                expected(f"a case near the next one, {self.next_index}", record.index, "index")
            self.unfinished += range(self.next_index, record.index)
            self.next_index = record.index + 1
        elif self.unfinished[place : place + 1] == [record.index]:
            del self.unfinished[place]
        else:
            return
        self.tally.add(record)
        if record.hit is not None and (finding := self.finding(record.hit)):
            finding.hit(self.settings.case_number(record.index), record.presumed)
        for counts in (self.features, self.recent_features.setdefault(str(epoch_of(record.index)), {})):
            for feature in record.features:
                counts[feature] = counts.get(feature, 0) + 1

    def features_before(self, epoch: int) -> Counter[str]:
        """The counts over finished cases of earlier epochs. Later calls must ask for this epoch or a later one."""
        self.recent_features = {key: counts for key, counts in self.recent_features.items() if int(key) >= epoch}
        earlier = Counter(self.features)
        for counts in self.recent_features.values():
            earlier -= Counter(counts)
        return earlier
