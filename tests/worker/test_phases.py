from shardbench.worker.memory.growth import Growth
from shardbench.worker.record.phases import Phases

MIB = 2**20


def phases_after(calls):
    """`calls` has the step of each call of one model with no gradients."""
    phases = Phases()
    for step in calls:
        phases.enter(phases.phase_for("evaluate", "model", step), "model")
        phases.note(step, 100 + step, 200, 0)
        phases.enter("train")
        phases.note(step, 50, 200, 0)
    return {peak["name"]: peak["peak_allocated_bytes"] for peak in phases.peaks()}, phases.visits["evaluate"]


def test_a_model_that_is_called_before_every_step_is_part_of_training():
    assert phases_after([0, 1, 2]) == ({"train": 102}, 0)
    assert phases_after([0, 20, 40]) == ({"train": 50, "evaluate": 140}, 3)


def growth_of(sizes, blocks):
    growth = Growth()
    for size, count in zip(sizes, blocks, strict=True):
        growth.add(size * MIB, count)
    return growth.bytes_per_step / MIB


def test_only_memory_that_keeps_growing_is_a_leak():
    steps = range(400)
    assert growth_of([3 * step + step % 7 for step in steps], steps) > 2.9
    assert growth_of([step // 10 for step in steps], [step // 10 for step in steps]) > 0.09
    assert growth_of(steps, [5] * 400) == 0  # batches that get longer
    assert growth_of([min(step, 390) for step in steps], [min(step, 390) for step in steps]) == 0  # a bounded buffer
    assert growth_of([step // 100 for step in steps], [step // 100 for step in steps]) == 0  # a few things built
