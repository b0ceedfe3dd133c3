"""Gives a copy of a predicted trial the times of its own spec's costs, without running torch."""

from shardbench.schema.declare import chosen
from shardbench.schema.json_files import RecordReader, to_json, write_text
from shardbench.schema.paths import cache_dir
from shardbench.schema.spec import Spec, TrialFiles
from shardbench.worker.simulation import draws_record, pipeline_record, simulate_trial
from virtual_gpu.costs.cost_model import REVISION
from virtual_gpu.simulate.simulator import clock_library
from virtual_gpu.simulate.step_times import step_times

_ROOMY_FRAC = 0.9  # of the allocator's room. Below it, other timing is taken not to decide whether the case fits


def simulate_again(files: TrialFiles) -> bool:
    """Returns False, and leaves the records alone, if the trial must be recorded anew.

    The allocator reuses a block once another stream has finished with it, so other costs may reserve other memory.
    """
    spec, records = Spec.read(files.spec), RecordReader(files.records(0)).read()
    assert spec.card
    library = clock_library(cache_dir() / "shim")
    timeline, _ = simulate_trial(files, library)
    if timeline.changed_polls:
        size = min(chosen(spec.settings.memory_limit, 2**63), spec.card["memory_mib"] * 2**20)
        room = size - 2**20 * (spec.card | spec.settings.card_changes)["outside_mib"]
        reserved = max(record.get("memory/peak_reserved_bytes") or 0 for record in records)
        if reserved > _ROOMY_FRAC * room or any(
            r["event"] == "failed" or r.get("memory/alloc_retries") for r in records
        ):
            return False
    for record in records:
        if "log_marks" in record:
            first, last, left_out = record["log_marks"]
            record |= step_times(timeline.marks(first, last), left_out)
        if record["event"] == "pipeline":
            record |= pipeline_record(files, library, record["stages"])
        if record["event"] == "draws":
            record |= draws_record(files, library, record["stages"])
        if "effective" in record:
            record["effective"] |= {"cost_model": REVISION} | (
                {"memory_from_other_costs": True} if timeline.changed_polls else {}
            )
    write_text(files.records(0), "".join(f"{to_json(record)}\n" for record in records))
    return True
