"""The break-even of made-up cases, whose turning points are known."""

import re
from dataclasses import replace

import pytest

from shardbench.analysis.break_even import break_even, findings
from shardbench.report.content.break_even import break_even_section
from shardbench.schema.records import Holder
from shardbench.schema.results import MemorySplit

MIB = 2**20


@pytest.fixture
def pair(fake_run):
    def case(degree, seq_len, speed, activations, checkpointed):
        base = fake_run.typed.cases[0]
        label = f"m sequence_parallel={degree} seq_len={seq_len} activation_checkpointing={str(checkpointed).lower()}"
        layout = {"sequence_parallel": degree, "grad_accumulation": degree, "activation_checkpointing": checkpointed}
        settings = replace(base.settings, seq_len=seq_len, **layout)
        named = replace(base, id=label, label=label, source="predicted", settings=settings)
        if not speed:
            return replace(named, status="oom", tokens_per_s=None, peak_allocated_bytes=None)
        held = {"mask": 10, "blocks": activations - 10}
        return replace(
            named,
            tokens_per_s=speed,
            peak_allocated_bytes=(100 + activations) * MIB,
            memory_split_bytes=MemorySplit(100 * MIB, 0, 0, activations * MIB, 0, None, None),
            peak_holders=[Holder(bytes=mib * MIB, part="activations", module=m, where=None) for m, mib in held.items()],
        )

    def pair(seq_len, unsplit, split, checkpointed=False):
        """Each side is its speed, or None for an OOM, and its MiB of activations."""
        return [case(1, seq_len, *unsplit, checkpointed), case(2, seq_len, *split, checkpointed)]

    return pair


def test_memory_and_speed_turn_at_their_own_lengths_and_a_short_split_does_not_pay(pair):
    cases = [
        *pair(128, (100, 20), (50, 25)),
        *pair(256, (100, 40), (70, 30)),
        *pair(512, (100, 210), (95, 110)),
        *pair(1024, (100, 410), (110, 210)),
        *pair(2048, (None, 0), (90, 410)),
        *pair(4096, (None, 0), (None, 0)),
    ]
    (entry,) = break_even(cases[::-1])
    assert (entry.saves_memory_from, entry.faster_from, entry.needed_from) == (256, 1024, 2048)
    assert [(name, finding["code"]) for name, finding in findings(cases)] == [
        (cases[place].id, "parallelism_does_not_pay") for place in (1, 3)
    ]
    left = entry.undivided
    assert left.parts_bytes == {"state": 100 * MIB, "divided": 200 * MIB, "whole": 10 * MIB, "gathered": 0}
    assert (left.seq_len, [holder["module"] for holder in left.whole]) == (1024, ["mask"])


def test_a_gain_that_is_lost_again_is_no_turning_point(pair):
    cases = [*pair(128, (100, 40), (120, 30)), *pair(256, (100, 80), (90, 90))]
    (entry,) = break_even(cases)
    assert (entry.saves_memory_from, entry.faster_from, entry.needed_from) == (None, None, None)
    said = break_even_section(entry, {case.id: case for case in cases}).sentences[0]
    assert said.count("at some lengths") == 2 and "no length" not in said


def test_speeds_that_were_never_compared_are_not_called_slower(pair):
    cases = pair(2048, (None, 0), (90, 410))
    assert (
        "no length at which both fit"
        in break_even_section(break_even(cases)[0], {case.id: case for case in cases}).sentences[0]
    )


@pytest.mark.parametrize(("split", "flagged"), [((150, 40), False), ((30, 36), True), ((95, 12), False)])
def test_one_measured_launch_is_judged_by_its_own_figures(pair, split, flagged):
    cases = [replace(case, source="measured", launches=case.launches[:1]) for case in pair(128, (100, 40), split)]
    assert bool(list(findings(cases))) == flagged


def test_a_peak_at_another_moment_names_no_module_as_whole(pair):
    unsplit, split = pair(512, (100, 210), (95, 150))
    split = replace(split, peak_holders=[Holder(bytes=150 * MIB, part="activations", module="(the loss)", where=None)])
    left = break_even([unsplit, split])[0].undivided
    assert (left.peak_moved, left.whole) == (True, [])


def test_splitting_and_checkpointing_are_told_apart(pair):
    cases = [*pair(512, (100, 300), (90, 160)), *pair(512, (75, 100), (70, 60), checkpointed=True)]
    said = break_even_section(break_even(cases)[1], {case.id: case for case in cases}).sentences
    assert re.search(r"split alone saves 140.*checkpointing alone 200.*both together 240", said[-1])
    assert not any("global batch" in sentence for sentence in said)


def test_an_unequal_global_batch_is_said(pair):
    unsplit, split = pair(512, (100, 300), (90, 160))
    split = replace(split, settings=replace(split.settings, grad_accumulation=1))
    said = break_even_section(break_even([unsplit, split])[0], {unsplit.id: unsplit, split.id: split}).sentences
    assert "Its global batch is 4, and the unsplit case's 8" in said[1]
