"""The parts of a report. Every value is already text, so a renderer chooses only the layout and how much to show."""

from dataclasses import dataclass, field

Row = dict[str, str]  # cells by column name


@dataclass(frozen=True)
class Section:
    """A table and the sentences that explain it: a plan, a search, or what a sweep shows."""

    title: str
    source: str
    rows: list[Row]
    sentences: list[str]
    text_columns: int = 1  # the rest hold numbers
    details: dict[str, list[Row]] = field(default_factory=dict)  # further tables, too long for a terminal
    files: dict[str, str] = field(default_factory=dict)  # the text of each file that was written
    is_detail: bool = False  # a terminal shows it only with --verbose


@dataclass(frozen=True)
class Memory:
    """What held a case's memory at its peak or when it ran out, and what would help."""

    total: str
    failed_allocation: str | None
    holders: list[Row]
    largest: list[str]  # the first few holders, in words
    remedies_heading: str
    remedies: list[str]


@dataclass(frozen=True)
class CaseEntry:
    id: str
    label: str
    source: str
    engine: str
    status: str
    names: Row  # a column for the model, the engine and each swept key, or else one for the label
    figures: Row
    speed_interval: str
    memory: Memory | None
    failure: str | None
    output: str | None  # what a user's command printed before it failed
    logs: str | None  # a path in the run folder, where there is a reason to look


@dataclass(frozen=True)
class Verdict:
    sentence: str
    brief: str  # its beginning, without what was only disclosed
    fair: bool


@dataclass(frozen=True)
class FindingEntry:
    code: str
    message: str
    advice: str
    labels: list[str]  # the cases that have it
    may_change_a_decision: bool


@dataclass(frozen=True)
class CaseGroup:
    """A run's measured cases, or its predicted ones. The two never share a table."""

    source: str
    ran_on: str
    cases: list[CaseEntry]
    conditions: list[str]  # where the figures are from, and what they cover
    details: list[str]  # how to read them
    only_checks_losses: bool  # CPU training beside predictions, whose speeds and comparisons mean little
    verdicts: list[Verdict]
    findings: list[FindingEntry]


@dataclass(frozen=True)
class Report:
    answer: list[str]
    caveats: list[str]
    groups: list[CaseGroup]
    sections: list[Section]
    problems: list[str]  # unfinished cases, and damaged files that were left out
    differences: list[Row]
    stacks: list[Row]  # each environment, its hardware and its library versions
