"""`plan`: the fastest and the cheapest way to train one model, and the files that set it up."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from shardbench.analysis.comparisons import grouped
from shardbench.analysis.costs import bill
from shardbench.app.fit import check_limited
from shardbench.app.run import Destination, FinishedRun, OpenRun, open_run
from shardbench.config import resolve
from shardbench.config.cards import card_of, device_like
from shardbench.config.sweep import Sweep
from shardbench.launch.supervise import predictions_at_once
from shardbench.report.accelerate_config import accelerate_lacks
from shardbench.report.recipes import write_recipes
from shardbench.schema import naming
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.records import Status
from shardbench.schema.searches import Choice, Fate, Fewest, Plan, Searches
from shardbench.schema.settings import Asked, Case, Settings
from shardbench.search import space
from shardbench.search.estimates import needed_bytes
from shardbench.search.fewest import FewestGpus
from shardbench.search.keys import MOST_TRIED
from shardbench.search.planner import SHOWN, Budget, Planner, host_bytes
from shardbench.search.probes import FolderProber, as_a_case, can_share
from shardbench.search.space import Best, Candidate
from shardbench.search.splits import split_set_ups


@dataclass(frozen=True)
class PlanOptions:
    headroom_frac: float
    host_bytes: int | None = None
    most: int | None = None
    confirm_steps: int | None = None


def _dividing(batches: Sequence[int], settings: Settings) -> Sequence[int]:
    """Those that give the global batch in a whole number of passes."""
    if settings.global_batch_size == AUTO:
        return batches
    share = settings.global_batch_size // settings.layout.data
    return [batch for batch in batches[:share] if share % batch == 0]


def asked_of(sweep: Sweep, options: PlanOptions) -> list[Asked]:
    """Each set-up, and each split of one, at its smallest batch or at one that any global batch allows."""
    space.check_one_job(sweep.cases)
    first = _batches(sweep, options.most)[0]
    asked = [replace(case, batch_size=first if case.global_batch_size == AUTO else 1) for case in sweep.cases]
    return asked + split_set_ups(asked, sweep.given)


def requested(sweep: Sweep) -> list[Asked]:
    """What a later command must repeat to resume. Plans that began without cai-hybrid resume with it."""
    return [case for case in sweep.cases if case.engine != "cai-hybrid" or "engine" in sweep.given]


def _cluster(settings: Settings) -> str:
    return f"{settings.world_size} x {settings.device}"


def _why_no_candidate(cases: list[Case]) -> str:
    if all(case.refusal for case in cases):
        return str(cases[0].refusal)
    return f"no batch_size gives global_batch_size={cases[0].settings.global_batch_size} in whole passes"


def _batches(sweep: Sweep, most: int | None) -> Sequence[int]:
    if "batch_size" not in sweep.given:
        return range(1, (most or MOST_TRIED) + 1)
    if most:
        raise BadInput("--max bounds the search for a batch, so it cannot go with batch_size.")
    return sorted({case.batch_size for case in sweep.cases})


def _card_bytes(settings: Settings, run: OpenRun) -> int:
    gpus = [] if settings.device == "cpu" else resolve.seen_by(settings, run.machine).gpus
    return int(min([chosen(settings.memory_limit, math.inf), *(gpu.memory_bytes for gpu in gpus)]))


def plan(sweep: Sweep, options: PlanOptions, to: Destination) -> FinishedRun:
    asked, batches = asked_of(sweep, options), _batches(sweep, options.most)
    swept = naming.swept_keys(asked)
    with open_run(requested(sweep), asdict(options), sweep.wandb, to) as run:
        check_limited(asked, run.machine)
        resolved = run.resolve(asked)
        candidates = space.candidates(resolve.distinct(resolved)[0], swept, lambda each: _dividing(batches, each))
        if not candidates:
            raise BadInput(f"there is nothing to choose among: {_why_no_candidate(resolved)}.")
        for candidate in candidates:
            candidate.speculative = len(asked) > len(sweep.cases) and candidate.settings.layout.group > 1
        example, folder = candidates[0].settings, run.take_folder()
        at_once = predictions_at_once(run.launcher, run.machine.cores) if can_share(run.launcher, example) else 1
        clusters = {_cluster(cases[0].settings): cases for cases in grouped(resolved, lambda c: _cluster(c.settings))}

        def save() -> None:
            record.candidates = [_fate(planner, each) for planner in planners for each in planner.candidates]
            record.probes = [probe for planner in planners for probe in planner.probes]
            folder.write_searches(Searches(plan=record))

        def planner_for(group: list[Candidate]) -> Planner:
            budget = Budget(_card_bytes(group[0].settings, run), options.headroom_frac, options.host_bytes)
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


def _fate(planner: Planner, candidate: Candidate) -> Fate:
    best = candidate.best
    batch, speed = (best.batch_size, best.probe.tokens_per_s) if best else (None, None)
    return Fate(candidate.label, batch, speed, bool(candidate.failure), planner.fate(candidate))


@dataclass(frozen=True)
class _Found:
    planner: Planner
    candidate: Candidate
    best: Best

    @property
    def settings(self) -> Settings:
        return replace(self.candidate.settings, batch_size=self.best.batch_size)

    def choice(self, case_id: str = "") -> Choice:
        settings, (batch, probe) = self.settings, self.best
        speed, passes = probe.tokens_per_s, settings.grad_accumulation
        figures = speed, probe.step_time_s * passes, needed_bytes(probe), host_bytes(settings, probe)
        seconds, reserved = probe.step_time_s_interval, probe.peak_reserved_bytes_interval
        outside = probe.outside_allocator_bytes or 0
        return replace(
            Choice(case_id, settings.engine, self.candidate.label, batch, *figures, probe.peak_allocated_bytes),
            device=settings.device,
            world_size=settings.world_size,
            card_bytes=self.planner.budget.card_bytes,
            grad_accumulation=passes,
            step_time_s_interval=seconds and (seconds[0] * passes, seconds[1] * passes),
            needed_bytes_interval=reserved and (round(reserved[0]) + outside, round(reserved[1]) + outside),
            unchecked=probe.unchecked,
            **bill(settings, speed)._asdict(),
        )

    def for_accelerate(self) -> "_Found | None":
        """Itself, or else the fastest that was tried on its cluster and that accelerate can set up."""
        tried = (_Found(self.planner, each, each.best) for each in self.planner.candidates if each.best)
        able = (each for each in (self, *tried) if not each.candidate.failure and not accelerate_lacks(each.settings))
        return max(able, key=lambda each: (each is self, each.best.probe.tokens_per_s), default=None)

    def write(self, folder: Path) -> dict[str, str]:
        other = self.for_accelerate()
        return write_recipes(folder, self.settings, self.best.probe.effective, other.settings if other else None)


def _answer(run: OpenRun, planners: list[Planner], swept: list[str], record: Plan) -> None:
    """The cheapest comes first where there are prices, and otherwise the fastest."""
    found = [_Found(planner, *ranked) for planner in planners for ranked in planner.ranking()[: planner.shown]]
    found.sort(key=lambda each: (each.choice().train_cost or 0, -each.best.probe.tokens_per_s))
    ids = run.set_cases([Case(as_a_case(each.settings)) for each in found], [*swept, "batch_size"], space.variants)
    first, fastest = found[0], max(found, key=lambda each: each.best.probe.tokens_per_s)
    assert first.planner.confirmed
    record.status, record.confirmed_steps = "ok", first.planner.confirmed.steps
    record.best, record.fastest = list(map(_Found.choice, found, ids)), ids[found.index(fastest)]
    record.cheapest = None if record.best[0].train_cost is None else ids[0]
    record.device, record.world_size, _ = first.candidate.cluster
    record.card_bytes, record.files = first.planner.budget.card_bytes, first.write(run.folder.path)
    record.accelerate = other.choice(ids[0] if other is first else "") if (other := first.for_accelerate()) else None
    record.accelerate_lacks = accelerate_lacks(first.settings)
    if fastest is not first:
        record.files |= {f"fastest/{name}": text for name, text in fastest.write(run.folder.path / "fastest").items()}


def _status_with_no_choice(candidates: list[Candidate]) -> Status:
    failures = [candidate.failure.status for candidate in candidates if candidate.failure]
    otherwise: Status = "unsupported" if len(failures) == len(candidates) else "oom"
    return next((status for status in failures if status != "unsupported"), otherwise)


def _fewest(run: OpenRun, planner: Planner, origins: list[tuple[Asked, Case]]) -> Fewest | None:
    """Always predicted, since the GPUs in question are not there. None where no virtual card is like the device."""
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
