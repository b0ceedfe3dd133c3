"""`fit` and `tune`: a search for each case of a sweep, then its answers run as ordinary cases."""

import math
from dataclasses import asdict, dataclass, replace

from shardbench.analysis.comparisons import work_of
from shardbench.analysis.statistics import known
from shardbench.app.run import Destination, FinishedRun, OpenRun, open_run
from shardbench.config import resolve
from shardbench.config.cards import device_like, on_card
from shardbench.config.sweep import Sweep
from shardbench.schema import commands, naming
from shardbench.schema.declare import AUTO, chosen
from shardbench.schema.errors import BadInput
from shardbench.schema.facts import Machine
from shardbench.schema.searches import Role, Search, Searches, Size
from shardbench.schema.settings import Asked, Case, Settings
from shardbench.search.keys import KEYS_OF, sizes_of, with_value
from shardbench.search.largest import Searcher
from shardbench.search.probes import FolderProber, as_a_case, can_share


@dataclass(frozen=True)
class FitOptions:
    key: str
    step: int | None = None
    most: int | None = None
    confirm_steps: int | None = None


def check_limited(cases: list[Asked], machine: Machine) -> None:
    for case in cases:
        if (case.device == "cpu" or (case.device == AUTO and not machine.gpus)) and case.memory_limit == AUTO:
            ways = "Give a memory_limit, as in memory_limit=64MiB, or predict for a GPU, as in device=virtual:a100-80gb"
            raise BadInput(f"CPU ranks have no GPU to fill. {ways}.")


def subjects_of(sweep: Sweep, key: str) -> list[Asked]:
    cases = [case for case in sweep.cases if key in case.flat()]
    if not cases:
        raise BadInput(f"no case of this run has {key}: add engine={key.partition('.')[0]}.")
    for case in cases:
        if key == "batch_size" and case.global_batch_size != AUTO:
            raise BadInput("fit tries any batch, and only some give global_batch_size. Leave that out, or use plan.")
        if case.command and key not in commands.keys_used(case.flat()):
            raise BadInput(f"the command has no {{{key}}}, so its {key} cannot be searched. Write it in its place.")
    # Cases that differ in the searched key alone are one search.
    first = cases[0].flat()[key] if key in KEYS_OF["fit"] else 1
    if key == "seq_len" and first != AUTO and any(case.tensor_parallel * case.sequence_parallel > 1 for case in cases):
        first += -first % math.lcm(*(2 * case.tensor_parallel * case.sequence_parallel for case in cases))
    if key == "batch_size":
        first += -first % math.lcm(*(chosen(case.microbatches, case.pipeline_parallel) for case in cases))
    return [with_value(case, key, first) for case in cases]


def fit(sweep: Sweep, options: FitOptions, to: Destination) -> FinishedRun:
    if options.step and options.most and options.step > options.most:
        raise BadInput(f"--step {options.step} is above --max {options.most}, which leaves nothing to try.")
    subjects, key = subjects_of(sweep, options.key), options.key
    swept = naming.swept_keys(subjects)
    with open_run(subjects, asdict(options), sweep.wandb, to) as run:
        check_limited(subjects, run.machine)
        cases = _with_earlier_kernels(resolve.distinct(run.resolve(subjects))[0], run)
        twins = _virtual_twins(cases, run)
        folder = run.take_folder()
        prober, records = FolderProber(folder, run.launcher, to.log), list[Search]()

        def save() -> None:
            folder.write_searches(Searches(records))

        def searcher(label: str, settings: Settings) -> Searcher:
            records.append(Search(key, label, settings.flat(), settings.source))
            return Searcher(records[-1], prober, save, in_pairs=can_share(run.launcher, settings))

        resolved = [case.settings for case in cases]
        searches = list(map(searcher, naming.labels(resolved, swept), resolved))
        with run.reporting():
            save()
            for search, case, twin in zip(searches, cases, twins, strict=True):
                if case.refusal:
                    search.record.status, search.record.reason = "unsupported", case.refusal
                else:
                    sizes = sizes_of(key, case.settings, case.facts, options.step, options.most)
                    hint = searcher(search.record.label, twin).estimate(sizes) if twin else None
                    search.run(sizes, hint, options.confirm_steps)
                save()
            _add_answers(run, [search for search in searches if search.record.status == "ok"], swept, key)
            save()
            run.run_cases()
        return run.finished


def _with_earlier_kernels(cases: list[Case], run: OpenRun) -> list[Case]:
    """Give a resumed search the kernels that it started with, whatever `auto` would choose today."""
    cases = list(cases)
    for place, search in enumerate(run.earlier.read_searches().searches[: len(cases)] if run.earlier else []):
        kept = {key: search.settings[key] for key in ("attention", "checkpoint_impl") if key in search.settings}
        cases[place] = replace(cases[place], settings=replace(cases[place].settings, **kept))
    return cases


def _virtual_twins(cases: list[Case], run: OpenRun) -> list[Settings | None]:
    """Each real-GPU case moved to the matching virtual GPU, or None where that cannot run it."""
    device = device_like(run.machine.gpus[0].name) if run.machine.gpus else None
    wanted = {
        place: replace(on_card(case.settings, device), compile=False)
        for place, case in enumerate(cases)
        if device and case.settings.device == "cuda" and not case.refusal
    }
    twins = dict(zip(wanted, run.resolve(list(wanted.values())), strict=True))
    return [twin.settings if (twin := twins.get(place)) and not twin.refusal else None for place in range(len(cases))]


def _add_answers(run: OpenRun, searches: list[Searcher], swept: list[str], key: str) -> None:
    """Add cases for each search's largest and fastest values, and for the largest that all its rivals fit."""

    def work(search: Searcher) -> object:
        return work_of(search.settings) | {key: None}

    roles = []
    for search in searches:
        rivals = known(other.record.best for other in searches if work(other) == work(search))
        values: dict[Role, Size | None] = {"equal": min(rivals)} if len(rivals) > 1 else {}
        values |= {"fastest": search.record.fastest, "best": search.record.best}
        if key == "loss_chunk_size":  # to show what chunking costs and saves at all
            values["unchunked"] = 0
        roles += [(search, role, with_value(search.settings, key, value)) for role, value in values.items()]
    ids = run.set_cases([Case(as_a_case(settings)) for *_, settings in roles], [*swept, key])
    for (search, role, _), case_id in zip(roles, ids, strict=True):
        search.record.cases[role] = case_id
