"""`plan`: the fastest and the cheapest way to train one model, and the files that set it up."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from shardbench.analysis.comparisons import grouped
from shardbench.analysis.training_cost import training_cost
from shardbench.app.fit import check_limited
from shardbench.app.run import Destination, FinishedRun, OpenRun, open_run
from shardbench.config import resolve
from shardbench.config.cards import card_of, device_like
from shardbench.config.sweep import Sweep
from shardbench.launch.supervise import predictions_at_once
from shardbench.report.progress import PlanProgress
from shardbench.schema import naming
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.paths import own_name
from shardbench.schema.records import Status
from shardbench.schema.searches import CandidateOutcome, Choice, Fewest, Plan, Searches
from shardbench.schema.settings import Asked, Case, Settings
from shardbench.search import space
from shardbench.search.estimates import needed_bytes
from shardbench.search.fewest import FewestGpus
from shardbench.search.keys import MOST_TRIED
from shardbench.search.planner import SHOWN, Budget, Planner, host_bytes
from shardbench.search.probes import FolderProber, as_a_case, can_share
from shardbench.search.recipes.accelerate import accelerate_differences, accelerate_lacks
from shardbench.search.recipes.files import config_values, write_recipes
from shardbench.search.space import Best, Candidate
from shardbench.search.splits import split_set_ups

_MOST_IN_A_PIPELINE = 2**14  # samples in a batch


@dataclass(frozen=True)
class PlanOptions:
    headroom_frac: float
    host_bytes: int | None = None
    most: int | None = None
    confirm_steps: int | None = None


def _dividing(batches: Sequence[int], settings: Settings) -> Sequence[int]:
    """The batch sizes that a pipeline can cut evenly, and that reach the global batch in whole passes."""
    if settings.microbatches > 1:
        batches = [batch for batch in batches[:_MOST_IN_A_PIPELINE] if batch % settings.microbatches == 0]
    if settings.global_batch_size == AUTO:
        return batches
    share = settings.global_batch_size // settings.layout.data
    return [batch for batch in batches[:share] if share % batch == 0]


def asked_of(sweep: Sweep, options: PlanOptions) -> list[Asked]:
    """Every set-up and its splits, at the smallest batch, or at batch 1 when a global batch is given."""
    space.check_one_job(sweep.cases)
    first = _batches(sweep, options.most)[0]
    asked = [replace(case, batch_size=first if case.global_batch_size == AUTO else 1) for case in sweep.cases]
    asked += split_set_ups(asked, sweep.given)
    cut = ((case, chosen(case.microbatches, case.pipeline_parallel)) for case in asked)
    return [replace(case, batch_size=case.batch_size + -case.batch_size % parts) for case, parts in cut]


def requested(sweep: Sweep) -> list[Asked]:
    """The cases that identify a plan on resume. cai-hybrid is left out so that plans begun without it resume."""
    return [case for case in sweep.cases if case.engine != "cai-hybrid" or "engine" in sweep.given]


def _cluster(settings: Settings) -> str:
    return f"{settings.world_size} x {settings.device}"


def _why_no_candidate(cases: list[Case]) -> str:
    if all(case.refusal for case in cases):
        return str(cases[0].refusal)
    return f"no batch_size gives global_batch_size={cases[0].settings.global_batch_size} in whole micro-batches"


def _batches(sweep: Sweep, most: int | None) -> Sequence[int]:
    if "batch_size" not in sweep.given:
        return range(1, (most or MOST_TRIED) + 1)
    if most:
        raise BadInput("--max bounds the search for a batch, so it cannot go with batch_size.")
    return sorted({case.batch_size for case in sweep.cases})


def card_bytes_of(settings: Settings, run: OpenRun) -> int:
    gpus = [] if settings.device == "cpu" else resolve.seen_by(settings, run.machine).gpus
    return int(min([chosen(settings.memory_limit, math.inf), *(gpu.memory_bytes for gpu in gpus)]))


def plan(sweep: Sweep, options: PlanOptions, to: Destination) -> FinishedRun:
    asked, batches = asked_of(sweep, options), _batches(sweep, options.most)
    # The batch size is searched for. It differs between these cases only because a pipeline needs a sample per stage.
    swept = [key for key in naming.swept_keys(asked) if key != "batch_size"]
    with open_run(requested(sweep), asdict(options), sweep.wandb, to) as run:
        check_limited(asked, run.machine)
        resolved = run.resolve(asked)
        candidates = space.candidates(resolve.distinct(resolved)[0], swept, lambda each: _dividing(batches, each))
        if not candidates:
            raise BadInput(f"no set-up can run: {_why_no_candidate(resolved)}.")
        for candidate in candidates:
            candidate.speculative = len(asked) > len(sweep.cases) and candidate.settings.layout.is_split
        example, folder = candidates[0].settings, run.take_folder()
        at_once = predictions_at_once(run.launcher, run.machine.cores) if can_share(run.launcher, example) else 1
        clusters = {_cluster(cases[0].settings): cases for cases in grouped(resolved, lambda c: _cluster(c.settings))}

        progress = PlanProgress(to.log)

        def save() -> None:
            record.candidates = [_fate(planner, each) for planner in planners for each in planner.candidates]
            record.probes = [probe for planner in planners for probe in planner.probes]
            folder.write_searches(Searches(plan=record))
            progress.show(record, sum(planner.set_ups_left for planner in planners))

        def planner_for(group: list[Candidate]) -> Planner:
            budget = Budget(card_bytes_of(group[0].settings, run), options.headroom_frac, options.host_bytes)
            prober = FolderProber(folder, run.launcher, to.log, budget.verdict, at_once)
            return Planner(group, budget, prober, save, SHOWN if len(clusters) == 1 else 1)

        planners = list(map(planner_for, grouped(candidates, lambda candidate: candidate.cluster)))
        record = Plan(example.source, example.model, example.device, example.world_size, **asdict(planners[0].budget))
        record.clusters = list(clusters) if len(clusters) > 1 else None
        tried = {_cluster(candidate.settings) for candidate in candidates}
        record.unsupported = {name: _why_no_candidate(clusters[name]) for name in clusters if name not in tried} or None
        with run.reporting():
            save()
            for planner in planners:
                planner.search(at_once, options.confirm_steps)
            if any(planner.confirmed for planner in planners):
                _answer(run, [planner for planner in planners if planner.confirmed], swept, record)
            else:
                if not record.clusters and any(each.bounds.too_big == 1 or not each.failure for each in candidates):
                    record.fewest_gpus = _fewest(run, planners[0], list(zip(asked, resolved, strict=True)))
                record.status = _status_with_no_choice(candidates)
            save()
            run.run_cases()
        return run.finished


def _fate(planner: Planner, candidate: Candidate) -> CandidateOutcome:
    best = candidate.best
    batch, speed = (best.batch_size, best.probe.tokens_per_s) if best else (None, None)
    return CandidateOutcome(candidate.label, batch, speed, bool(candidate.failure), planner.fate(candidate))


@dataclass(frozen=True)
class _Finalist:
    planner: Planner
    candidate: Candidate
    best: Best

    @property
    def settings(self) -> Settings:
        return replace(self.candidate.settings, batch_size=self.best.batch_size)

    def choice(self, case_id: str = "") -> Choice:
        settings, (batch, probe) = self.settings, self.best
        speed, micro_batches = probe.tokens_per_s, settings.grad_accumulation
        figures = speed, probe.step_time_s * micro_batches, needed_bytes(probe), host_bytes(settings, probe)
        seconds, reserved = probe.step_time_s_interval, probe.peak_reserved_bytes_interval
        outside = probe.outside_allocator_bytes or 0
        return replace(
            Choice(case_id, settings.engine, self.candidate.label, batch, *figures, probe.peak_allocated_bytes),
            device=settings.device,
            world_size=settings.world_size,
            card_bytes=self.planner.budget.card_bytes,
            grad_accumulation=micro_batches,
            step_time_s_interval=seconds and (seconds[0] * micro_batches, seconds[1] * micro_batches),
            needed_bytes_interval=reserved and (round(reserved[0]) + outside, round(reserved[1]) + outside),
            unchecked=probe.unchecked,
            step_time_draws=probe.step_time_draws,
            **training_cost(settings, speed)._asdict(),
        )

    def for_accelerate(self) -> "_Finalist | None":
        """This set-up if accelerate supports it, and otherwise the fastest tried on its cluster that it does."""
        tried = (_Finalist(self.planner, each, each.best) for each in self.planner.candidates if each.best)
        able = (each for each in (self, *tried) if not each.candidate.failure and not accelerate_lacks(each.settings))
        return max(able, key=lambda each: (each is self, each.best.probe.tokens_per_s), default=None)

    def write(self, folder: Path) -> dict[str, str]:
        other = self.for_accelerate()
        return write_recipes(folder, self.settings, self.best.probe.effective, other.settings if other else None)


def _command(settings: Settings) -> list[str]:
    texts = {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in config_values(settings).items()
    }
    quoted = {key: '"' + text.replace('"', '""') + '"' if "," in text else text for key, text in texts.items()}
    return [own_name(), *(f"{key}={text}" for key, text in quoted.items())]


def _answer(run: OpenRun, planners: list[Planner], swept: list[str], record: Plan) -> None:
    """Record the best set-ups and write their files. They are ranked by cost if there are prices, or by speed."""
    found = [_Finalist(planner, *ranked) for planner in planners for ranked in planner.ranking()[: planner.shown]]
    found.sort(key=lambda each: (each.choice().train_cost or 0, -each.best.probe.tokens_per_s))
    ids = run.set_cases([Case(as_a_case(each.settings)) for each in found], [*swept, "batch_size"], space.variants)
    first, fastest = found[0], max(found, key=lambda each: each.best.probe.tokens_per_s)
    assert first.planner.confirmed
    record.status, record.confirmed_steps = "ok", first.planner.confirmed.steps
    record.best, record.fastest = list(map(_Finalist.choice, found, ids)), ids[found.index(fastest)]
    record.best = [
        replace(choice, command=_command(each.settings)) for choice, each in zip(record.best, found, strict=True)
    ]
    record.cheapest = None if record.best[0].train_cost is None else ids[0]
    record.device, record.world_size, _ = first.candidate.cluster
    record.card_bytes, record.files = first.planner.budget.card_bytes, first.write(run.folder.path)
    record.accelerate = other.choice(ids[0] if other is first else "") if (other := first.for_accelerate()) else None
    record.accelerate_lacks = accelerate_lacks(first.settings)
    if other:
        record.accelerate_differences = accelerate_differences(other.settings, other.best.probe.effective) or None
    if fastest is not first:
        record.files |= {f"fastest/{name}": text for name, text in fastest.write(run.folder.path / "fastest").items()}


def _status_with_no_choice(candidates: list[Candidate]) -> Status:
    failures = [candidate.failure.status for candidate in candidates if candidate.failure]
    otherwise: Status = "unsupported" if len(failures) == len(candidates) else "oom"
    return next((status for status in failures if status != "unsupported"), otherwise)


def _fewest(run: OpenRun, planner: Planner, origins: list[tuple[Asked, Case]]) -> Fewest | None:
    """Predict the fewest GPUs on which a set-up fits. None if no virtual GPU matches the device."""
    device: str | None = planner.candidates[0].settings.device
    if device in ("cpu", "cuda"):
        device = device_like(run.machine.gpus[0].name) if device == "cuda" else None
    if device is None:
        return None
    run.launcher.set_up([replace(c.settings, device=device) for c in planner.candidates])

    def on_gpus(candidate: Candidate, count: int) -> Settings | None:
        asked, known = next(pair for pair in origins if pair[1].settings == candidate.settings)
        decided = {key: getattr(known.settings, key) for key in ("model", "env", "attention", "checkpoint_impl")}
        larger = replace(asked, **decided, device=device, world_size=count, nodes=AUTO, compile=False)
        (case,) = resolve.for_machine([larger], run.machine)
        (case,) = resolve.for_workers([replace(case, facts=known.facts, stack=known.stack)], run.machine)
        return None if case.refusal else case.settings

    return FewestGpus(planner, on_gpus).search(card_of(device).gpus_per_node)
