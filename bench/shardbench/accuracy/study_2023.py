"""Figures that Alexander Isenko measured on two A100-80GB cards in September 2023: rank 0's, over about 50 steps.

His code is at github.com/cirquit/fsdp-profiling, and his logs at github.com/cirquit/fsdp-memory-analysis.
"""

from dataclasses import replace

from shardbench.accuracy.scoring import RealRun, real_run
from shardbench.config.sweep import load_sweep
from shardbench.schema.errors import check_among
from shardbench.schema.paths import bundled
from shardbench.schema.results import Result

# By series, which names a file in cfg/study-2023: batch size, peak allocated and reserved MiB, retries and step time.
MEASURED = {
    "gpt2-fsdp-1.13": [(8, 19846.7, 24016, 0, 2.44), (48, 58326.3, 79328, 0, 13.56)],
    "gpt2-fsdp-nightly": [(8, 16127.8, 22024, 0, 1.97), (32, 36911.4, 48406, 0, 7.59), (64, 64619.3, 79848, 95, 16.17)],
    "gpt2-gemini": [(8, 14995.2, 17404, 0, 2.06), (32, 28196.1, 34352, 0, 7.42), (98, 64508.2, 78762, 1, 22.28)],
    "t5-fsdp-1.13": [(8, 19405.0, 26890, 0, 1.46), (60, 73582.9, 80088, 32, 9.08)],
    "t5-fsdp-nightly": [(8, 15813.1, 21106, 0, 1.28), (32, 37434.8, 47894, 0, 4.43), (69, 74190.6, 79856, 117, 10.52)],
    "t5-fsdp-nightly-expandable": [(32, 37434.8, 45484, 0, 4.42)],
}


def study_runs(series: list[str], steps: int | None = None) -> list[RealRun]:
    """The runs of the named series, or of all. `steps` is how many to predict, including the warm-up."""
    runs = []
    for name in dict.fromkeys(series or MEASURED):
        check_among("series", name, MEASURED)
        (settings,) = load_sweep(bundled(f"cfg/study-2023/{name}.yaml"), []).cases
        settings = replace(settings, steps=steps - settings.warmup_steps) if steps else settings
        for batch_size, used, reserved, retries, seconds in MEASURED[name]:
            measured = Result(status="ok", alloc_retries=retries, step_time_s=seconds)
            measured = replace(measured, peak_allocated_bytes=round(used * 2**20), peak_reserved_bytes=reserved * 2**20)
            at_batch = replace(settings, batch_size=batch_size)
            runs.append(real_run(f"{name} {batch_size}", "the 2023 study", "A100-80GB", at_batch, measured))
    return runs
