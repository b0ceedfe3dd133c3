"""A W&B workspace for shardbench's runs, grouped by engine."""

from typing import Any, cast, get_args

from shardbench.report.charts.style import ENGINE_COLOURS
from shardbench.schema.results import Cause

_RATES = ("tokens_per_s", "model_tflops_per_rank", "utilisation_frac")
_FRAGMENTATION = ("fragmentation_frac", "rounding_overhead_frac", "alloc_retries", "mean_segment_bytes")
# The first screen: a bar for each engine and case, from the runs' summaries.
SIDE_BY_SIDE = {
    "tokens_per_s": "Throughput (tokens/s)",
    "peak_allocated_bytes": "Peak allocated memory (bytes)",
    "peak_reserved_bytes": "Peak reserved memory (bytes)",
    "step_time_s": "Step time (s)",
    "alloc_retries": "Allocator retries",
    "peak_node_host_bytes": "Host memory of a node (bytes)",
}
_PHASES = [f"phases/{name}_peak_allocated_bytes" for name in ("setup", "train", "evaluate", "save")]
_STAGES = [f"stages/{stage}_peak_allocated_bytes" for stage in range(8)]
_CAUSES = [f"step_split/{cause}_s" for cause in get_args(Cause)]
_WHY = {"Where the time goes (s)": _CAUSES, "Peak by phase (bytes)": _PHASES, "Peak by pipeline stage (bytes)": _STAGES}
SECTIONS = {
    "Throughput": [*(f"throughput/{name}" for name in _RATES), "train/loss"],
    "Memory": ["memory/peak_allocated_bytes", "memory/peak_reserved_bytes", "gpu/memory_used_bytes", "host/rss_bytes"],
    "Fragmentation": [f"memory/{name}" for name in _FRAGMENTATION],
    "Timing": ["time/step_s", "time/forward_s", "time/backward_s", "time/optimizer_s"],
    "Hardware": ["gpu/utilisation_percent", "gpu/power_w", "gpu/temperature_c", "gpu/throttled", "host/load_1m"],
}


def workspace(entity: str, project: str, group: str) -> Any:
    """Build the workspace. Only saving it needs the network."""
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports.v2.interface import BarPlot, LinePlot, SummaryMetric

    def bars(title: str, *metrics: str) -> Any:
        return BarPlot(title=title, metrics=[SummaryMetric(name) for name in metrics])

    panels = {"Engines side by side": [bars(title, name) for name, title in SIDE_BY_SIDE.items()]}
    panels |= {name: [LinePlot(title=y, x="step", y=[y]) for y in metrics] for name, metrics in SECTIONS.items()}
    panels["Time, phases and stages"] = [bars(title, *metrics) for title, metrics in _WHY.items()]
    sections = [workspaces.Section(name=name, is_open=True, panels=[*plots]) for name, plots in panels.items()]
    runs = workspaces.RunsetSettings(
        filters=[workspaces.Metric("Group") == group, workspaces.Metric("JobType") == "trial"],
        # Within an engine, by case: a mean over different models or batches would mean nothing.
        groupby=[workspaces.Config("engine"), workspaces.Config("case")],
        group_colors=cast(Any, ENGINE_COLOURS),
    )
    return workspaces.Workspace(entity, project, name=f"shardbench {group}", sections=sections, runset_settings=runs)
