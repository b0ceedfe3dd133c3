"""A run's answer: the few sentences that the terminal, the report and W&B begin with."""

from collections import Counter

from shardbench.analysis.comparisons import by_model
from shardbench.analysis.headroom import free_frac
from shardbench.report import units
from shardbench.report.content.break_even import turning_points
from shardbench.report.content.coverage import PHASE_NAMES, peak_place
from shardbench.report.content.plan import plan_sentences
from shardbench.report.content.searches import search_sentence
from shardbench.report.content.sweeps import likely_speeds
from shardbench.report.content.verdict import comparison
from shardbench.schema.naming import model_name
from shardbench.schema.records import Finding
from shardbench.schema.results import CaseResult, Comparison, OkCase, Summary, is_ok

_MOST_MODELS = 3
_FINDINGS_OF_TIMING = ("host_busy", "rank_lags", "speed_drifts", "unsettled")
_ENDINGS = {  # of a measured case and of a predicted one
    "oom": ("ran out of memory", "would run out of memory"),
    "deadlock": ("deadlocked", "would deadlock"),
    "crashed": ("crashed", "crashed"),
    "timeout": ("did not finish in time", "did not finish in time"),
    "diverged": ("diverged", "diverged"),
    "unsupported": ("cannot be run", "cannot be predicted"),
}
_DURING = PHASE_NAMES | {"forward": "the forward pass", "backward": "the backward pass"}
_DURING |= {"optimizer": "the optimizer's step", "data": "the work between two steps"}


def _ending(case: CaseResult) -> str:
    words = _ENDINGS.get(case.status, (case.status,) * 2)[case.source == "predicted"]
    return words.replace("memory", "host memory") if case.out_of_memory == "host" else words


def _failure_sentence(case: CaseResult) -> str:
    place = f" in {_DURING[case.phase]}" if case.phase in _DURING else ""
    place += "" if case.step is None else f", at step {case.step:,}"
    place += f", on rank {case.rank}" if case.rank else ""
    is_predicted = case.source == "predicted" and case.status in ("oom", "deadlock")
    return f"{case.label} {_ending(case)}{place}{' (predicted)' * is_predicted}."


def _failures(cases: list[CaseResult]) -> list[str]:
    failed = [case for case in cases if not is_ok(case)]
    if len(failed) <= 2:
        return list(map(_failure_sentence, failed))
    counts = ", ".join(f"{number} {ending}" for ending, number in Counter(map(_ending, failed)).most_common())
    return [f"Of {units.count(len(cases), 'case')}, {counts}."]


def _lone_case(case: OkCase) -> str:
    speed = f"{units.rate(case.tokens_per_s)} {units.speed_unit([case])}"
    peak = f"{units.size(case.peak_allocated_bytes)}{peak_place(case)}"
    if case.settings.device == "cpu":
        return f"{case.label} trained on CPU at {speed}, and peaked at {peak} (measured)."
    free = "" if (frac := free_frac(case)) is None else f", with {max(0, frac):.0%} of the GPU free"
    if case.source == "measured":
        return f"{case.label} fits{free}. It ran at {speed}, and peaked at {peak} (measured)."
    likely = likely_speeds(case.tokens_per_s, case.step_time_s, case.step_time_s_interval)
    doubt = f"predicted, likely {likely}" if case.step_time_s_interval else "predicted"
    return f"{case.label} would fit{free}. It would run at {speed} ({doubt}), and peak at {peak}."


def _pairs_within(cases: list[OkCase], pairs: list[Comparison]) -> list[Comparison]:
    ids = {case.id for case in cases}
    return [pair for pair in pairs if pair.a in ids and pair.b in ids]


def _of_one_model(group: list[OkCase], pairs: list[Comparison]) -> str:
    cases, own = {case.id: case for case in group}, _pairs_within(group, pairs)
    own = [pair for pair in own if {"engine", "command"} & {*pair.subject}] or own
    own = [pair for pair in own if pair.fair] or own
    if not own:
        return _lone_case(max(group, key=lambda case: case.tokens_per_s))
    # The fastest case that had a rival, against its nearest one.
    top = max(own, key=lambda pair: sorted((cases[side].tokens_per_s for side in (pair.a, pair.b)), reverse=True))
    sentence = comparison(top, cases[top.a], cases[top.b], brief=True)
    engines = {cases[top.a].settings.engine, cases[top.b].settings.engine}
    alike = [pair for pair in own if {cases[pair.a].settings.engine, cases[pair.b].settings.engine} == engines]
    wins = Counter(cases[pair.faster].settings.engine for pair in alike if pair.faster)
    if len(alike) > 1 and wins and "engine" in top.subject:
        tally = " and ".join(f"{engine} won {number}" for engine, number in wins.most_common())
        return f"{sentence} Of {len(alike)} comparisons between these two engines, {tally}."
    return sentence


def loss_check(summary: Summary) -> str | None:
    """What CPU training shows beside predictions: that the engines train alike. None if it is not there for that."""
    ok = list(filter(is_ok, summary.cases))
    on_cpu = [case for case in ok if case.settings.device == "cpu"]
    pairs = _pairs_within(on_cpu, summary.comparisons)
    gaps = [pair.largest_loss_gap for pair in pairs if pair.fair and pair.largest_loss_gap is not None]
    if (
        len({case.engine for case in on_cpu}) < 2
        or not pairs
        or len(gaps) < len(pairs)
        or all(case.source == "measured" for case in ok)
    ):
        return None
    if any(difference.key == "loss" for pair in pairs for difference in pair.differences):
        return None
    engines = " and ".join(dict.fromkeys(case.engine for case in on_cpu))
    models = " and ".join(dict.fromkeys(model_name(case.settings.model) for case in on_cpu))
    return f"Trained for real on CPU, {engines} gave {models} the same losses, within {max(*gaps, 1e-4):.2g}."


def findings_to_read(case: CaseResult, summary: Summary) -> list[Finding]:
    """A case that ran on CPU only to check the losses has no timing worth a finding."""
    of_timing = [finding for finding in case.findings if finding["code"] in _FINDINGS_OF_TIMING]
    ignored = of_timing if of_timing and case.settings.device == "cpu" and loss_check(summary) else []
    return [finding for finding in case.findings if finding not in ignored]


def answer(summary: Summary) -> list[str]:
    cases, searches = summary.cases, summary.own_searches
    if summary.plan:
        return plan_sentences(summary.plan)
    if searches and (len(searches) <= _MOST_MODELS or not cases):
        compared = [_of_one_model(group, summary.comparisons) for group in by_model(cases) if len(group) > 1]
        return [*map(search_sentence, searches[:_MOST_MODELS]), *compared[:1]]
    groups = sorted(by_model(cases), key=lambda group: group[0].settings.device == "cpu")
    if losses := loss_check(summary):
        groups = [group for group in groups if group[0].settings.device != "cpu"]
    by_id = {case.id: case for case in cases}
    sentences = [turning_points(entry, by_id) for entry in summary.break_even if len(entry.rows) > 1][:2]
    if not sentences:
        sentences = [_of_one_model(group, summary.comparisons) for group in groups[:_MOST_MODELS]]
        if others := groups[_MOST_MODELS:]:
            sentences.append(f"The table has {units.count(len(others), 'more model')}.")
    return [*sentences, *filter(None, [losses]), *_failures(cases)] or ["No case has finished."]


def caveats(summary: Summary) -> list[str]:
    """What a reader who sees only the answer must also know. The terminal shows each of these in its own place."""
    pairs, findings = (
        summary.comparisons,
        {finding["code"] for case in summary.cases for finding in findings_to_read(case, summary)},
    )
    unfair = sum(not pair.fair for pair in pairs)
    applies = {
        f"{units.count(len(summary.unfinished), 'case')} did not finish.": summary.unfinished,
        f"{unfair} of {units.count(len(pairs), 'comparison')} {'was' if unfair == 1 else 'were'} not fair.": unfair,
        f"The run has {units.count(len(findings), 'finding')} to read.": findings,
        "Speeds on CPU say nothing of GPU speed.": any(is_ok(c) and c.settings.device == "cpu" for c in summary.cases),
    }
    said = [sentence for sentence, condition in applies.items() if condition]
    return [" ".join(said)] if said and not summary.plan else []


def headline(summary: Summary) -> list[str]:
    return answer(summary) + caveats(summary)
