"""What holds a case's memory, and what would help."""

from shardbench.report import units
from shardbench.report.content.coverage import peak_place
from shardbench.report.content.model import Memory
from shardbench.schema.records import SMALLER, Holder
from shardbench.schema.results import CaseResult, Remedy

_MOST_NAMED = 3


def _size(count: int) -> str:
    return units.size(count) if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _place(holder: Holder) -> str:
    module, where = holder["module"], holder["where"]
    within = "" if not module else f" {module}" if module.startswith("(") else f" in {module}"
    part = "gathered parameters or buffers" if holder["part"] == "gathered" else holder["part"].replace("_", " ")
    return f"{_size(holder['bytes'])} of {part}{within}" + (f" at {where}" if where else "")


def _remedy(remedy: Remedy, lacking_bytes: int | None) -> str:
    """Only a lower bound on the shortfall is known, so no remedy is promised to be enough."""
    too_little = ", which is not enough by itself" if remedy.saves_bytes < (lacking_bytes or 0) else ""
    return f"{remedy.change} would save about {_size(remedy.saves_bytes)}{too_little}"


def memory_of(case: CaseResult) -> Memory | None:
    holders, failed = case.peak_holders or [], case.failed_allocation
    if not holders and not failed:
        return None
    total = sum(holder["bytes"] for holder in holders)
    moment = "at the peak, before the first step" if case.peak_in_setup else f"at the peak{peak_place(case)}"
    if case.status == "oom" and case.settings.device != "cpu":
        moment = "when it ran out"
    allocation = "The allocation that made the peak" if case.out_of_memory == "limit" else "The allocation that failed"
    ran_out_early = case.phase in ("setup", "data", "forward")
    caveat = ", on the low side since the step had not reached its peak" if ran_out_early else ""
    lacking = f" The GPU lacks at least {_size(case.lacking_bytes)}." if case.lacking_bytes else ""
    return Memory(
        total=f"{_size(total)} {moment}",
        failed_allocation=f"{allocation}: {_place(failed)}.{lacking}" if failed else None,
        holders=[
            {
                "part": holder["part"].replace("_", " "),
                "module": holder["module"] or "-",
                "line": holder["where"] or "-",
            }
            | {"size": _size(holder["bytes"]), "share": f"{holder['bytes'] / total:.1%}"}
            for holder in holders
        ],
        largest=[_place(holder) for holder in holders if holder["module"] != SMALLER][:_MOST_NAMED],
        remedies_heading=f"What would help (estimates{caveat}):",
        remedies=[_remedy(remedy, case.lacking_bytes) for remedy in case.remedies or []],
    )
