"""The planner against made-up machines, whose every set-up can be enumerated."""

import math
import random
from dataclasses import replace

import pytest

from shardbench.accuracy.ranges import around
from shardbench.app.plan import _Finalist
from shardbench.config import resolve
from shardbench.config.sweep import load_sweep
from shardbench.report import units
from shardbench.report.content.plan import plan_section, plan_sentences
from shardbench.schema import naming
from shardbench.schema.engines import ENGINES
from shardbench.schema.facts import Machine, Stack
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.results import TrialResult
from shardbench.schema.searches import CandidateOutcome, Choice, Plan, PlanProbe
from shardbench.search import space
from shardbench.search.fewest import leanest
from shardbench.search.planner import Budget, Planner, host_bytes
from shardbench.search.probes import Probed
from shardbench.search.splits import split_set_ups

PARAMETERS, GIB = 10**9, 2**30
BATCHES = range(1, 257)
JOB = ["model=gpt2-xl", "device=virtual:a100-40gb", "world_size=4"]


@pytest.fixture(scope="module")
def cases():
    return described(load_sweep(None, JOB, space.SPACE).cases)


def described(asked):
    machine = Machine("any", 2, 0, [])
    known = (
        ModelFacts(PARAMETERS, 1600, 1024, ["sdpa"], ["torch"], family="gpt2", heads=24, key_value_heads=24),
        Stack("2", ["use_orig_params", "hybrid sharding", "tp_size"], [80], {}),
    )
    placed = [resolve.Case(c.settings, c.refusal, *known) for c in resolve.for_machine(asked, machine)]
    return resolve.for_workers(placed, machine), naming.swept_keys(asked)


class World:
    """Each strategy has its own fixed costs and hideable communication, and the allocator's cache is uneven."""

    def __init__(self, seed, candidates):
        draw = random.Random(seed)
        self.seed, self.launches = seed, 0
        self.sample_bytes = GIB * 2 ** draw.uniform(-1, 4)
        self.by_settings = {repr(c.settings.flat() | self.lengths()): c for c in candidates}
        self.speed = {c.kernels: draw.uniform(0.08, 0.1) for c in candidates}
        self.fixed = {
            c.strategy(): (
                draw.uniform(0.2, 0.35) if c.offloads else draw.uniform(0.005, 0.1),
                draw.uniform(0, 0.5),
                draw.uniform(1, 5),
            )
            for c in candidates
        }

    @staticmethod
    def lengths():
        return dict.fromkeys(("batch_size", "steps", "warmup_steps", "memory_split"))

    def result(self, candidate, batch):
        checkpointed, chunked = candidate.recompute
        optimizer_s, link_s, buffers = self.fixed[candidate.strategy()]
        kernels_s = batch * self.speed[candidate.kernels] * (1.3 if checkpointed else 1) * (1.03 if chunked else 1)
        seconds = max(kernels_s, link_s) + optimizer_s
        per_sample = self.sample_bytes * ((0.08 if checkpointed else 0.85) + (0 if chunked else 0.15))
        allocated = 16 * candidate.resident_parameters + buffers * GIB + batch * per_sample
        reserved = allocated * random.Random(f"{self.seed} {candidate.label} {batch}").uniform(1.08, 1.095)
        return TrialResult(
            status="ok" if reserved < 38 * GIB else "oom",
            tokens_per_s=4096 * batch / seconds if reserved < 38 * GIB else None,
            step_time_s=seconds,
            phase_times_s={"optimizer": optimizer_s},
            peak_allocated_bytes=allocated,
            peak_reserved_bytes=reserved,
            outside_allocator_bytes=2 * GIB,
            peak_host_tensor_bytes=100 * GIB if candidate.offloads else 1,
            **dict.fromkeys(("repeat", "launch", "wall_s", "process_peak_bytes")),
        )

    def __call__(self, probes):
        self.launches += len(probes)
        found = (self.by_settings[repr(probe.settings.flat() | self.lengths())] for probe in probes)
        results = [self.result(c, probe.settings.batch_size) for c, probe in zip(found, probes, strict=True)]
        judged = zip((probe.settings for probe in probes), results, strict=True)
        return [Probed(settings, result, self.budget.verdict(settings, result), 3, "") for settings, result in judged]


class HostBoundWorld(World):
    """Small batches all wait for the host and peak in the optimizer, so they seem to cost no time and no memory."""

    def result(self, candidate, batch):
        found, floor = super().result(candidate, batch), super().result(candidate, 4)
        line = super().result(candidate, 10**4).step_time_s - self.fixed[candidate.strategy()][0]
        found = replace(found, kernel_time_s=line * batch / 10**4, forward_peak_bytes=found.peak_allocated_bytes)
        if batch >= 4 or not candidate.recompute[0] or floor.status != "ok":
            return found
        slow = {"step_time_s": floor.step_time_s, "tokens_per_s": 4096 * batch / floor.step_time_s}
        return replace(found, **slow, peak_allocated_bytes=floor.peak_allocated_bytes)


class OptimizerPeakWorld(World):
    """The optimizer holds the peak until the samples take more than its temporaries, which fill most of the card."""

    def result(self, candidate, batch):
        found = super().result(candidate, batch)
        peak = max(found.peak_allocated_bytes, 29 * GIB)
        reserved = found.peak_reserved_bytes * peak / found.peak_allocated_bytes
        sizes = {"peak_allocated_bytes": peak, "peak_reserved_bytes": reserved}
        return replace(found, forward_peak_bytes=found.peak_allocated_bytes, **sizes)


def planned(cases, seed, budget, at_once=1, kind=World):
    candidates = space.candidates(*cases, lambda _: BATCHES)
    world = kind(seed, candidates)
    world.budget = budget
    planner = Planner(candidates, budget, world, lambda: None)
    planner.search(at_once, None)
    return world, planner


@pytest.mark.parametrize("seed", range(12))
def test_the_choice_is_within_2_percent_of_the_best_in_a_fraction_of_the_launches(cases, seed):
    budget = Budget(40 * GIB, 0.1, None)
    world, planner = planned(cases, seed, budget, at_once=1 + seed % 3)
    best = 0
    for candidate in planner.candidates:
        for batch in BATCHES:
            if budget.verdict(candidate.settings, result := world.result(candidate, batch)) != "ok":
                break
            best = max(best, result.tokens_per_s)
    assert planner.confirmed.result.tokens_per_s > 0.98 * best
    assert planner.confirmed.result.peak_reserved_bytes + 2 * GIB <= 36 * GIB
    assert world.launches < len(planner.candidates)
    probed = [(probe.candidate, probe.value) for probe in planner.probes]
    assert len(set(probed)) == len(probed) - 1  # the confirmation


@pytest.mark.parametrize("seed", range(4))
def test_room_under_the_optimizers_peak_is_used(cases, seed):
    budget = Budget(40 * GIB, 0.1, None)
    easy, hard = (planned(cases, seed, budget, kind=kind)[1] for kind in (World, OptimizerPeakWorld))
    assert hard.confirmed.result.tokens_per_s > 0.98 * easy.confirmed.result.tokens_per_s


@pytest.mark.parametrize("seed", range(6))
def test_small_batches_that_wait_for_the_host_cost_no_further_launches(cases, seed):
    budget = Budget(40 * GIB, 0.1, None)
    (plain, easy), (bound, hard) = (planned(cases, seed, budget, kind=kind) for kind in (World, HostBoundWorld))
    assert hard.confirmed.result.tokens_per_s > 0.98 * easy.confirmed.result.tokens_per_s
    assert bound.launches <= plain.launches


def test_a_runner_up_is_called_one_and_each_probe_has_its_own_source(cases):
    planner = planned(cases, 0, Budget(40 * GIB, 0.1, None))[1]
    assert [planner.fate(each) for each, _ in planner.ranking()[:3]] == ["the choice", "a runner-up", "a runner-up"]
    plan = Plan("measured", "gpt2-xl", "cuda", 4, 40 * GIB, 0.1, None)
    unmarked = replace(planner.probes[0], source=None, candidate="gpt2-xl fsdp world_size=8")
    assert [plan.source_of(probe) for probe in (planner.probes[0], unmarked)] == ["predicted"] * 2


@pytest.mark.parametrize(("source", "speed", "said"), [("predicted", 95, 1), ("predicted", 90, 0), ("measured", 95, 0)])
def test_a_plan_that_has_no_intervals_still_says_which_are_too_close(source, speed, said):
    best = [Choice(name, name, f"gpt2 {name}", 4, rate, 1, GIB, 0) for name, rate in (("fsdp", 100), ("ddp", speed))]
    fates = [CandidateOutcome(choice.candidate, 4, choice.tokens_per_s, False, "the choice") for choice in best]
    plan = Plan(source, "gpt2", "cuda", 4, 40 * GIB, 0.1, None, "ok", best, candidates=fates, confirmed_steps=10)
    assert sum("may be the fastest" in sentence for sentence in plan_sentences(plan)) == said


@pytest.mark.parametrize(
    ("tries", "said"),
    [
        ([("oom", None)], "No set-up of ColossalAI's trained. The report says why for each."),
        (
            [("ok", 70), ("no_headroom", 80)],
            "ColossalAI's best try was gemini at batch_size=1: 70.0 tokens/s (predicted).",
        ),
        ([("no_headroom", 80)], "80.0 tokens/s (predicted), but it leaves too little memory free."),
    ],
)
def test_a_plan_says_how_the_other_library_did_when_it_is_not_among_the_best(tries, said):
    best = [Choice("fsdp", "fsdp", "gpt2 fsdp", 4, 100, 1, GIB, 0)]
    fates = [CandidateOutcome(f"gpt2 {engine}", None, None, False, "") for engine in ("fsdp", "gemini")]
    plan = Plan("predicted", "gpt2", "cuda", 4, 40 * GIB, 0.1, None, "ok", best, candidates=fates, confirmed_steps=10)
    for batch, (status, speed) in enumerate(tries, 1):
        plan.probes.append(PlanProbe(batch, status, None, None, None, speed, *[None] * 4, 3, "", "gpt2 gemini", None))
    assert plan_sentences(plan)[-1].endswith(said)
    assert not any("ColossalAI" in line for line in plan_sentences(replace(plan, candidates=fates[:1])))


def test_unknown_host_memory_is_not_zero(cases):
    planner = planned(cases, 0, Budget(40 * GIB, 0.1, None))[1]
    result = replace(planner.confirmed.result, peak_host_tensor_bytes=None)
    assert host_bytes(planner.confirmed.settings, result) is None


def test_it_offloads_only_when_nothing_resident_fits_and_the_host_has_room(cases):
    assert not planned(cases, 0, Budget(40 * GIB, 0.1, None))[1].ranking()[0][0].offloads
    assert planned(cases, 0, Budget(7 * GIB, 0.1, None))[1].ranking()[0][0].offloads
    assert planned(cases, 0, Budget(7 * GIB, 0.1, 300 * GIB))[1].ranking() == []


def test_the_leanest_set_up_checkpoints_and_takes_a_chunk_smaller_than_the_pass(cases):
    lean = leanest(space.candidates(*cases, lambda _: BATCHES))
    assert {candidate.recompute for candidate in lean} == {(True, 256)}
    assert {candidate.settings.engine for candidate in lean} == set(ENGINES) - {"cai-hybrid"}  # which only splits


class SplitWorld(World):
    """A group shares a sample's memory and arithmetic, and waits for a tenth of that again at each doubling."""

    def result(self, candidate, batch):
        group = candidate.settings.layout.group
        result = super().result(candidate, batch / group)
        speed = result.tokens_per_s and result.tokens_per_s / (1 + 0.1 * math.log2(group))
        return replace(result, tokens_per_s=speed)


def planned_with_splits(sample_bytes, *given):
    sweep = load_sweep(None, [*JOB, *given], space.SPACE)
    splits = split_set_ups(sweep.cases, sweep.given)
    candidates = space.candidates(*described(sweep.cases + splits), lambda _: BATCHES)
    for candidate in candidates:
        candidate.speculative = candidate.settings.layout.group > 1
    world = SplitWorld(0, candidates)
    world.budget, world.sample_bytes = Budget(40 * GIB, 0.1, None), sample_bytes
    planner = Planner(candidates, world.budget, world, lambda: None)
    planner.search(2, None)
    launched = [c.settings.layout.group for c in candidates if c.label in {probe.candidate for probe in planner.probes}]
    return planner.confirmed.settings.layout.group, launched


def test_a_split_is_chosen_when_nothing_else_fits_and_not_launched_when_it_cannot_gain():
    assert planned_with_splits(1000 * GIB)[0] == 4
    assert planned_with_splits(500 * GIB)[0] == 2
    assert set(planned_with_splits(GIB)[1]) == {1}


def test_a_split_is_chosen_when_it_spares_an_offload_that_is_slower():
    assert planned_with_splits(400 * GIB)[0] == 2


def test_a_degree_that_the_user_gave_is_not_varied():
    sweep = load_sweep(None, [*JOB, "sequence_parallel=1"], space.SPACE)
    assert split_set_ups(sweep.cases, sweep.given) == []


def test_a_recipe_is_not_tried_where_a_lighter_one_is_too_slow_at_any_batch(cases):
    candidates, budget = space.candidates(*cases, lambda _: BATCHES), Budget(40 * GIB, 0.1, None)
    world = HostBoundWorld(0, candidates)  # which gives the kernels' own time, as a prediction does
    world.budget, world.sample_bytes = budget, GIB / 4
    Planner(candidates, budget, world, lambda: None).search(1, None)
    checkpointed = {
        candidate.recompute for candidate in candidates if candidate.recompute[0] and candidate.bounds.fitting
    }
    assert checkpointed == {(True, 0)}


class AccumulatingWorld(World):
    """A step of several passes, whose time is known to within a factor of 1.2."""

    def __call__(self, probes):
        def whole_step(probed):
            seconds = probed.result.step_time_s * probed.settings.grad_accumulation
            return replace(probed.result, step_time_s=seconds, step_time_s_interval=around(seconds, 1.2))

        return [replace(probed, result=whole_step(probed)) for probed in super().__call__(probes)]

    @staticmethod
    def lengths():
        return World.lengths() | {"grad_accumulation": None}


def test_the_likely_range_of_a_step_of_many_passes_surrounds_its_prediction():
    job = [*JOB, "engine=fsdp", "batch_size=1", "global_batch_size=64", "train_tokens=1B"]
    candidates = space.candidates(*described(load_sweep(None, job, space.SPACE).cases), lambda _: [1])
    world = AccumulatingWorld(1, candidates)
    world.budget = Budget(40 * GIB, 0.1, None)
    planner = Planner(candidates, world.budget, world, lambda: None)
    planner.search(1, None)
    candidate, best = planner.ranking()[0]
    assert best.probe.step_time_s_interval == pytest.approx(around(best.probe.step_time_s, 1.2))
    choice = _Finalist(planner, candidate, best).choice()
    assert choice.grad_accumulation == 16
    fates = [CandidateOutcome(choice.candidate, 1, choice.tokens_per_s, False, "the choice")]
    said = " ".join(
        plan_sentences(Plan("predicted", "gpt2", "cuda", 4, GIB, 0.1, None, "ok", [choice], candidates=fates))
    )
    speeds = units.between(around(choice.tokens_per_s, 1.2), units.rate)
    assert (
        f"likely to give {speeds} tokens/s, and to take {units.between(around(choice.train_time_s, 1.2), units.hours)}"
        in said
    )


@pytest.mark.parametrize("stored", [2.0, 32.0])
def test_a_stored_range_that_counted_the_passes_twice_is_read_right(stored):
    choice = Choice(
        "a", "fsdp", "a", 1, 100, 2.0, GIB, 0, grad_accumulation=16, step_time_s_interval=around(stored, 1.2)
    )
    assert choice.step_time_s_interval == pytest.approx(around(2.0, 1.2))


def test_a_plan_says_where_accelerate_differs():
    plan = Plan("predicted", "gpt2", "cuda", 4, 40 * GIB, 0.1, None, accelerate_differences=["It has one thread."])
    assert any(
        sentence.endswith("differs from the plan. It has one thread.") for sentence in plan_section(plan).sentences
    )
