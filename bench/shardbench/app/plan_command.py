"""`plan -- COMMAND`: the fastest or the cheapest way to run a user's own command, whose whole job fits."""

import shutil
from dataclasses import asdict, replace
from typing import NamedTuple

from shardbench.analysis.comparisons import grouped
from shardbench.analysis.training_cost import training_cost
from shardbench.app.fit import check_limited
from shardbench.app.plan import PlanOptions, card_bytes_of
from shardbench.app.run import Destination, FinishedRun, OpenRun, open_run
from shardbench.config.sweep import Sweep
from shardbench.launch.supervise import predictions_at_once
from shardbench.report.progress import PlanProgress
from shardbench.schema import commands, naming
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.results import TrialResult, trained
from shardbench.schema.searches import CandidateOutcome, Choice, Plan, Searches
from shardbench.schema.settings import Asked, Case, Settings
from shardbench.search import space
from shardbench.search.command_choices import CommandChoice, with_and_without_checkpointing, with_smaller_optimizers
from shardbench.search.command_planner import Answer, CommandPlanner, first_steps
from shardbench.search.estimates import needed_bytes
from shardbench.search.planner import Budget, plan_probe
from shardbench.search.probes import FolderProber, Probe, Probed, can_share

_LARGEST_BATCH = 1024
_NOTHING_TO_VARY = (
    "this command gives plan nothing to choose. Write {batch_size} and {grad_accumulation} in it, or list values of a"
    " variable, as in vars.ckpt=false,true with {ckpt}."
)


class _Cluster(NamedTuple):
    """One device and number of ranks, after the command has been launched on it once."""

    name: str
    ranks: int
    first_launch: TrialResult
    choices: list[CommandChoice]  # none if that launch failed, other than by running out of memory


def asked_of(sweep: Sweep) -> list[Asked]:
    """The plan holds the global batch itself, since only a first launch shows how many ranks share it."""
    if len({case.command for case in sweep.cases}) > 1:
        raise BadInput("a plan is for one job, so it takes one command.")
    space.check_one_job(sweep.cases, also=("vars",))
    used, holds = commands.keys_used(sweep.cases[0].flat()), sweep.cases[0].global_batch_size != AUTO
    if "grad_accumulation" in used and not holds and "grad_accumulation" not in sweep.given:
        raise BadInput("the command has {grad_accumulation}, so give the global_batch_size that it must hold.")
    if "global_batch_size" in used:  # the script works out its own accumulation
        return [replace(case, batch_size=1) for case in sweep.cases]
    return [replace(case, global_batch_size=AUTO, batch_size=1) for case in sweep.cases]


class _CommandPlan:
    def __init__(self, run: OpenRun, sweep: Sweep, options: PlanOptions, to: Destination) -> None:
        self._run, self._options, self._to, self._sweep = run, options, to, sweep
        self._swept = naming.swept_keys(asked := asked_of(sweep))
        self._global_batch = chosen(sweep.cases[0].global_batch_size, None)
        resolved = run.resolve(asked)
        if refusal := next((case.refusal for case in resolved if case.refusal), None):
            raise BadInput(f"no set-up can run: {refusal}.")
        self._cases = list({repr(case.settings): case.settings for case in resolved}.values())
        first = self._cases[0]
        self._used = commands.keys_used(first.flat())
        self._at_once = predictions_at_once(run.launcher, run.machine.cores) if can_share(run.launcher, first) else 1
        self._choices: list[CommandChoice] = []
        self._progress = PlanProgress(to.log)
        budget = asdict(self._budget(first))
        self.record = Plan(first.source, commands.script_name(first.command), first.device, 1, **budget)

    def _budget(self, case: Settings) -> Budget:
        return Budget(card_bytes_of(case, self._run), self._options.headroom_frac, self._options.host_bytes)

    def save(self) -> None:
        self.record.candidates = list(map(_outcome, self._choices))
        self._run.folder.write_searches(Searches(plan=self.record))
        left = sum(not choice.failure and choice.bounds.next() is not None for choice in self._choices)
        self._progress.show(self.record, left)

    def _launch(self, probes: list[Probe]) -> list[Probed]:
        run, budget = self._run, self._budget(probes[0].settings)
        done = FolderProber(run.folder, run.launcher, self._to.log, budget.verdict, self._at_once)(probes)
        for probe, probed in zip(probes, done, strict=True):
            if probed.folder not in [earlier.folder for earlier in self.record.probes]:
                self.record.probes.append(plan_probe(probed, probe.label))
            self.record.unit = probed.result.effective.get("unit", self.record.unit)
        self.save()
        return done

    def _launch_once(self, cases: list[Settings]) -> _Cluster:
        """Learn the command's ranks, and its Trainer's arguments. With placeholders it is given the smallest batch."""
        first, has_a_batch = cases[0], "batch_size" in self._used
        if "grad_accumulation" in self._used and self._global_batch:
            first = replace(first, grad_accumulation=max(1, self._global_batch // chosen(first.world_size, 1)))
        label = naming.label(first, naming.variant(first, self._swept))
        (probed,) = self._launch(
            [Probe(f"{label} batch_size=1" if has_a_batch else f"{label} as given", first_steps(first))]
        )
        ranks = chosen((probed.result.settings or first).world_size, 1)
        cluster = _Cluster(f"{ranks} x {first.device}", ranks, probed.result, [])
        if probed.result.status not in ("ok", "oom"):
            return cluster
        trainer = None if has_a_batch else probed.result.effective.get("trainer")
        if not (trainer or has_a_batch or self._swept):
            raise BadInput(_NOTHING_TO_VARY)
        if trainer and not self._global_batch:
            self._global_batch = ranks * trainer["per_device_train_batch_size"] * trainer["gradient_accumulation_steps"]
        if self._global_batch and self._global_batch % ranks:
            raise BadInput(f"a global batch of {self._global_batch} cannot be shared evenly among {ranks} ranks.")
        share = self._global_batch // ranks if self._global_batch else None
        batches = self._batches(share, bool(trainer)) if trainer or has_a_batch else [1]
        choices = [
            CommandChoice(case, naming.variant(case, self._swept), batches, share, trainer, probed.result.effective)
            for case in cases
        ]
        return cluster._replace(choices=choices)

    def _batches(self, share: int | None, has_a_trainer: bool) -> list[int]:
        most, is_listed = self._options.most or _LARGEST_BATCH, "batch_size" in self._sweep.given
        listed = sorted({case.batch_size for case in self._sweep.cases})
        if not share:
            return listed if is_listed else [2**power for power in range(most.bit_length())]
        accumulates = has_a_trainer or {"grad_accumulation", "global_batch_size"} & self._used
        allowed = listed if is_listed else range(1, most + 1)
        if found := [batch for batch in allowed if (share % batch == 0 if accumulates else batch == share)]:
            return found
        raise BadInput(f"no batch that may be tried gives each rank its {share} samples of the global batch.")

    def _search(self, given: list[CommandChoice]) -> Answer | None:
        choices = [each for choice in given for each in with_and_without_checkpointing(choice)]
        self._choices += choices
        return CommandPlanner(choices, self._launch, self._budget(given[0].case).usable_bytes, self._at_once).search()

    def find(self) -> list[tuple[Answer, int]]:
        """Each cluster's answer and ranks. Another optimizer is tried only if no cluster has an answer without."""
        clusters = list(map(self._launch_once, grouped(self._cases, lambda case: (case.device, case.world_size))))
        record, ran = self.record, [cluster for cluster in clusters if cluster.choices]
        record.world_size, record.clusters = clusters[0].ranks, [c.name for c in clusters] if clusters[1:] else None
        failures = {cluster.name: cluster.first_launch for cluster in clusters if not cluster.choices}
        record.unsupported = {name: f"{each.status}: {each.reason}" for name, each in failures.items()} or None
        found = [(answer, cluster.ranks) for cluster in ran if (answer := self._search(cluster.choices))]
        for cluster in [] if found else ran:
            smaller = zip(*map(with_smaller_optimizers, cluster.choices), strict=True)
            if answer := next(filter(None, (self._search(list(each)) for each in smaller)), None):
                found.append((answer, cluster.ranks))
        statuses = [each.status for each in (*failures.values(), *(c.failure for c in self._choices if c.failure))]
        record.status = "ok" if found else statuses[0] if statuses else "oom"
        return found

    def answer(self, found: list[tuple[Answer, int]]) -> None:
        """Record the answers, cheapest first if there are prices. Each one's last probe becomes a case of the run."""
        run, record = self._run, self.record
        choices = sorted(((self._choice(*each), each[0]) for each in found), key=lambda pair: _rank(*pair))
        variants = [answer.choice.variant for _, answer in choices]
        ids = run.set_cases([Case(answer.whole_job.settings) for _, answer in choices], [], lambda *_: variants)
        for case, (_, answer) in zip(run.folder.cases, choices, strict=True):
            if not run.folder.finished_repeats(case):
                shutil.copytree(run.folder.path / answer.whole_job.folder, run.folder.new_trial(case, 0).files.folder)
        run.read_results()
        record.best = [replace(choice, case=case_id) for (choice, _), case_id in zip(choices, ids, strict=True)]
        first, settings = record.best[0], choices[0][1].whole_job.settings
        record.fastest = max(record.best, key=lambda choice: (not choice.changes_learning, choice.tokens_per_s)).case
        record.cheapest = None if settings.price_per_gpu_hour == AUTO else first.case
        record.device, record.world_size = settings.device, first.world_size or 1
        record.card_bytes = self._budget(settings).card_bytes

    def _choice(self, answer: Answer, ranks: int) -> Choice:
        choice, batch, result = answer.choice, answer.batch, answer.whole_job.result
        assert trained(result)
        figures = result.tokens_per_s, result.step_time_s, needed_bytes(result), result.peak_node_host_bytes
        return replace(
            Choice("", result.effective.get("engine", "none"), choice.label, batch, *figures),
            peak_allocated_bytes=result.peak_allocated_bytes,
            device=choice.case.device,
            world_size=ranks,
            card_bytes=self._budget(choice.case).card_bytes,
            grad_accumulation=choice.accumulation(batch),
            step_time_s_interval=result.step_time_s_interval,
            step_time_draws=result.step_time_draws,
            unchecked=result.unchecked,
            command=choice.words(batch),
            training_arguments=choice.training_arguments(batch) or None,
            set_in_the_script=not choice.takes_flags if choice.trainer else None,
            changes_learning=choice.changes_learning,
            **training_cost(result.settings or choice.case, result.tokens_per_s, result.job_time_s)._asdict(),
        )


def _rank(choice: Choice, answer: Answer) -> tuple[bool, float, float]:
    price = chosen(answer.choice.case.price_per_gpu_hour, 0) * (choice.world_size or 1)
    return bool(choice.changes_learning), price / choice.tokens_per_s, -choice.tokens_per_s


def _outcome(choice: CommandChoice) -> CandidateOutcome:
    if choice.failure:
        return CandidateOutcome(choice.label, None, None, True, f"{choice.failure.status}: {choice.failure.reason}")
    if not choice.best:
        fate = "no batch fits" if choice.bounds.too_big == 1 else "estimated to be no faster"
        return CandidateOutcome(choice.label, None, None, False, fate)
    batch, probe = choice.best
    return CandidateOutcome(
        choice.label, batch, probe.tokens_per_s, False, "its first steps fit", choice.changes_learning
    )


def plan_command(sweep: Sweep, options: PlanOptions, to: Destination) -> FinishedRun:
    with open_run(sweep.cases, asdict(options), sweep.wandb, to) as run:
        check_limited(sweep.cases, run.machine)
        plan = _CommandPlan(run, sweep, options, to)
        run.take_folder()
        with run.reporting():
            plan.save()
            if found := plan.find():
                plan.answer(found)
            plan.save()
            run.run_cases()
        return run.finished
