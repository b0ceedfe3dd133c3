"""What `plan` chose, how sure that is, and what else it tried."""

import re
import shlex

from shardbench.accuracy.ranges import paired_range, ratio_range
from shardbench.report import units
from shardbench.report.content.model import Section
from shardbench.report.content.searches import probe_row
from shardbench.report.content.sweeps import cost_cells, likely_speeds, never_checked
from shardbench.schema.engines import ENGINES
from shardbench.schema.naming import label_without, model_name
from shardbench.schema.searches import CandidateOutcome, Choice, Fewest, Plan, PlanProbe

_ERROR_WITHOUT_RANGES = 0.08  # the median error of the cost model that made the plans which have no ranges


def _set_up(row: Choice | CandidateOutcome | Fewest | PlanProbe, plan: Plan) -> str:
    """A set-up's label without the model, and for a choice without its cluster, which is shown beside it."""
    label = (row.candidate or "").removeprefix(model_name(plan.model)).strip()
    label = re.sub(r"^(\S+) (?=\S+=)", r"\1 with ", label) if "=" not in label.split(" ")[0] else label
    return label_without(label, "device", "world_size").removesuffix(" with") if isinstance(row, Choice) else label


def _nothing_fits(plan: Plan, job: str, free: str) -> list[str]:
    sentences, fewest = [f"Nothing fits {job} while leaving {free}."], plan.fewest_gpus
    near = [probe for probe in plan.probes if probe.status == "no_headroom" and "world_size=" not in probe.candidate]
    if closest := min(near, key=lambda probe: probe.needed_bytes or 0, default=None):
        size = units.size(closest.needed_bytes)
        sentences.append(f"{_set_up(closest, plan)} runs in {size}, so a lower --headroom would let it through.")
    if fewest and fewest.world_size:
        how = _set_up(fewest, plan)
        sentences.append(f"The fewest GPUs that would do are {fewest.world_size} (predicted), running {how}.")
    elif fewest and plan.status == "oom":
        sentences.append(f"No number of GPUs up to {fewest.most_tried:,} would do (predicted).")
    return sentences


def _takes(choice: Choice) -> str:
    cost = "" if choice.train_cost is None else f" and costs {units.money(choice.train_cost)}"
    return f", so the training takes {units.hours(choice.train_time_s)}{cost}" if choice.train_time_s else ""


def _run(choice: Choice, plan: Plan) -> str:
    micro_batches = f" in {choice.grad_accumulation} micro-batches" if (choice.grad_accumulation or 1) > 1 else ""
    speed = f"{units.rate(choice.tokens_per_s)} {plan.speed_unit} ({plan.source})"
    return f"{_set_up(choice, plan)} at batch_size={choice.batch_size}{micro_batches}: {speed}{_takes(choice)}."


def _merit(choice: Choice) -> float:
    return 1 / choice.train_cost if choice.train_cost else choice.tokens_per_s


def _too_close(plan: Plan, other: Choice, lead: float) -> bool:
    mine, theirs = plan.best[0].step_time_s_interval, other.step_time_s_interval
    draws = plan.best[0].step_time_draws, other.step_time_draws
    if draws[0] and draws[1] and plan.best[0].device == other.device:
        return paired_range(lead, draws[0], draws[1], same_kernels=True)[0] <= 1
    if mine and theirs:
        return ratio_range(lead, mine, theirs)[0] <= 1
    return plan.source == "predicted" and 1 / lead > 1 - _ERROR_WITHOUT_RANGES


def _uncertainty(plan: Plan) -> list[str]:
    first, found = plan.best[0], list[str]()
    if seconds := first.step_time_s_interval:
        likely = f"{likely_speeds(first.tokens_per_s, first.step_time_s, seconds)} {plan.speed_unit}"
        steps = (first.train_time_s or 0) / first.step_time_s
        likely += (
            f", and to take {units.between((steps * seconds[0], steps * seconds[1]), units.hours)}" if steps else ""
        )
        found.append(f"On real GPUs, the best choice is likely to give {likely}.")
    if first.needed_bytes_interval and first.needed_bytes_interval[1] > (first.card_bytes or 0):
        found.append("Predicted memory can be off by more than it leaves free, so confirm on a real GPU that it fits.")
    return found


def _is_colossalais(label: str) -> bool:
    return any(ENGINES[word].package == "colossalai" for word in label.split() if word in ENGINES)


def _colossalais_best(plan: Plan) -> list[str]:
    """How ColossalAI did, if it was in the search and none of its set-ups is among the best."""
    was_searched = any(_is_colossalais(each.candidate) for each in plan.candidates)
    if not was_searched or any(_is_colossalais(choice.engine) for choice in plan.best):
        return []
    ran = [probe for probe in plan.probes if _is_colossalais(probe.candidate) and probe.tokens_per_s]
    if not (best := max(ran, key=lambda probe: (probe.status == "ok", probe.tokens_per_s), default=None)):
        return ["No set-up of ColossalAI's trained. The report says why for each."]
    speed = f"{units.rate(best.tokens_per_s)} {plan.speed_unit} ({plan.source})"
    caveat = "" if best.status == "ok" else ", but it leaves too little memory free"
    return [f"ColossalAI's best try was {_set_up(best, plan)} at batch_size={best.value}: {speed}{caveat}."]


def _over_clusters(plan: Plan, free: str) -> list[str]:
    by_case = {choice.case: choice for choice in plan.best}
    roles = {"cheapest": plan.cheapest, "fastest": plan.fastest}
    roles = {"cheapest and fastest": plan.fastest} if plan.cheapest == plan.fastest else roles
    sentences = [
        f"The {role} is {by_case[c].cluster}, running {_run(by_case[c], plan)}" for role, c in roles.items() if c
    ]
    sentences.append(f"Each row ran {plan.confirmed_steps} steps with at least {free}.")
    first, *others = plan.best
    if others and _too_close(plan, others[0], _merit(first) / _merit(others[0])):
        behind = f"{_merit(first) / _merit(others[0]) - 1:.1%} {'more' if first.train_cost else 'longer'}"
        behind = f"{'costs' if first.train_cost else 'takes'} {behind}"
        sentences.append(f"{others[0].cluster} {behind}. That is inside the error, so either may win on real GPUs.")
    sentences += _uncertainty(plan)
    unsupported = plan.unsupported or {}
    answered = {choice.cluster for choice in plan.best} | unsupported.keys()
    unfit = [cluster for cluster in plan.clusters or [] if cluster not in answered]
    sentences += [f"Nothing fits on {' or '.join(unfit)}."] * bool(unfit)
    return sentences + [f"Nothing was tried on {cluster}: {reason}." for cluster, reason in unsupported.items()]


def _accelerate_sentences(plan: Plan) -> list[str]:
    differences = plan.accelerate_differences or []
    differs = [" ".join(["Training under accelerate.yaml differs from the plan.", *differences])] if differences else []
    if not plan.accelerate_lacks:
        return differs
    lacks = f"accelerate cannot set the choice up, since its config has no {plan.accelerate_lacks}"
    if plan.accelerate:
        return [f"{lacks}. accelerate.yaml is for {_run(plan.accelerate, plan)}", *differs]
    return [f"{lacks}. No set-up that was tried does without, so there is no accelerate.yaml."]


def _how_to_run(choice: Choice) -> list[str]:
    """The lines that give a user's command."""
    lines = [f"  {shlex.join(choice.command or [])}"]
    if choice.set_in_the_script:
        values = {name: _in_python(text) for name, text in (choice.training_arguments or {}).items()}
        lines.append(f"First set these in the script's TrainingArguments: {', '.join(map('='.join, values.items()))}.")
    return lines


def _in_python(text: str) -> str:
    return text if text.isdigit() else text.title() if text in ("true", "false") else f'"{text}"'


def _faster_with_other_learning(plan: Plan) -> list[str]:
    to_beat = max(choice.tokens_per_s for choice in plan.best)
    chosen = {choice.candidate for choice in plan.best}
    return [
        f"{each.candidate} gives {units.rate(each.tokens_per_s)} {plan.speed_unit} in its first steps ({plan.source}). "
        f"It was not chosen, because it changes what is learned: {each.changes_learning}."
        for each in plan.candidates
        if each.changes_learning and (each.tokens_per_s or 0) > to_beat and each.candidate not in chosen
    ]


def _command_sentences(plan: Plan, job: str, free: str) -> list[str]:
    by_case, first = {choice.case: choice for choice in plan.best}, plan.best[0]
    sentences = []
    if first.changes_learning:
        sentences.append(f"Nothing fits {job} with {free}, unless you change what is learned.")
    roles = {"cheapest": by_case.get(plan.cheapest or ""), "fastest": by_case.get(plan.fastest or "")}
    roles = {"cheapest and fastest": first} if plan.cheapest == plan.fastest else roles
    for role, choice in ((role, choice) for role, choice in roles.items() if choice):
        where = f" is on {choice.cluster}, and" if plan.clusters else ""
        change = f" With that command, {choice.changes_learning}." if choice.changes_learning else ""
        speed = f"{units.rate(choice.tokens_per_s)} {plan.speed_unit} ({plan.source}){_takes(choice)}"
        sentences += [f"The {role} command that leaves {free}{where} gives {speed}.{change}", *_how_to_run(choice)]
    sentences += _faster_with_other_learning(plan)
    answered = {choice.cluster for choice in plan.best} | (plan.unsupported or {}).keys()
    unfit = [cluster for cluster in plan.clusters or [] if cluster not in answered]
    return sentences + [f"Nothing fits on {' or '.join(unfit)}."] * bool(unfit) + _uncertainty(plan)


def plan_sentences(plan: Plan) -> list[str]:
    job = f"{model_name(plan.model)} on {' or '.join(plan.clusters or [f'{plan.world_size} x {plan.device}'])}"
    free = f"{plan.headroom_frac * 100:g}% of each GPU free"
    failed = [each for each in plan.candidates if each.failed]
    unrun = f"{units.count(len(failed), 'set-up')} could not be run"
    failures = [f"{unrun}, such as {_set_up(each, plan)}: {each.fate}" for each in failed[:1]]
    if plan.status == "unfinished":
        return [f"The plan for {job} did not finish."]
    unlaunched = [f"On {name} the command ended as {why}" for name, why in (plan.unsupported or {}).items()]
    if len(failed) == len(plan.candidates):
        return [f"There is no plan for {job}.", *(failures or unlaunched)]
    if not plan.best:
        return _nothing_fits(plan, job, free) + failures
    if plan.confirmed_steps is None:  # a command is followed to its end instead
        return _command_sentences(plan, job, free) + failures + unlaunched
    if plan.clusters:
        return _over_clusters(plan, free) + failures
    first, *others = plan.best
    sentences = [f"For {job}, run {_run(first, plan)} It ran {plan.confirmed_steps} steps with at least {free}."]
    if close := [row for row in others if _too_close(plan, row, first.tokens_per_s / row.tokens_per_s)]:
        gap = 1 - close[-1].tokens_per_s / first.tokens_per_s
        sentences.append(
            f"The {len(close) + 1} fastest set-ups are within {max(gap, 0.001):.1%} of each other, which is inside "
            "the prediction's error. On real GPUs any of them may be the fastest."
        )
    return sentences + _uncertainty(plan) + _colossalais_best(plan) + failures


def plan_section(plan: Plan) -> Section:
    accumulates = any((choice.grad_accumulation or 1) > 1 for choice in plan.best)
    rows = [
        {
            "set-up": (f"{row.cluster}, " if plan.clusters else "") + (_set_up(row, plan) or model_name(plan.model)),
            "batch": str(row.batch_size),
            **({"micro-batches": str(row.grad_accumulation)} if accumulates else {}),
            **cost_cells(row),
            plan.speed_unit: units.rate(row.tokens_per_s),
            "GPU used": units.size(row.needed_bytes),
            "headroom": f"{1 - row.needed_bytes / (row.card_bytes or plan.card_bytes):.0%}",
            "host RAM": units.size(row.host_bytes),
        }
        for row in plan.best
    ]
    launched = {probe.candidate.partition(" batch_size=")[0] for probe in plan.probes} & {
        each.candidate for each in plan.candidates
    }
    effort = f"The search took {units.count(len(plan.probes), 'launch')}."
    if ruled_out := len(plan.candidates) - len(launched):
        effort += f" It ruled out {ruled_out} of {units.count(len(plan.candidates), 'set-up')} without running them."
    candidates = [
        {
            "set-up": _set_up(each, plan),
            "outcome": each.fate,
            "best batch tried": units.number(each.batch_size),
            plan.speed_unit: units.rate(each.tokens_per_s),
        }
        for each in sorted(plan.candidates, key=lambda each: -(each.tokens_per_s or 0))
    ]
    probes = [
        probe_row(each.candidate, "batch_size", each, plan.speed_unit) | {"source": plan.source_of(each)}
        for each in plan.probes
    ]
    unchecked = never_checked(choice.unchecked for choice in plan.best)
    details = {"Every set-up": candidates, "Probes": probes}
    return Section(
        "Plan",
        plan.source,
        rows,
        [*plan_sentences(plan), *unchecked, *_accelerate_sentences(plan), effort],
        1,
        details,
        plan.files,
    )
