"""From timings to a card, for what the virtual GPU cannot show in a real one's place."""

import pytest

from shardbench.accuracy.fit_rates import calibrated
from shardbench.schema.calibration import SIDE, GpuFacts, Timings
from virtual_gpu.costs.cards import CARDS

A100 = GpuFacts("NVIDIA A100-SXM4-80GB", 81920, 80, 108, 1, [], {})


def card_that_reaches(burst_tflops, sustained_tflops):
    burst_s, sustained_s = (2 * SIDE**3 / (1e12 * tflops) for tflops in (burst_tflops, sustained_tflops))
    return calibrated(
        CARDS["a100-80gb"], A100, Timings(burst_s, sustained_s, 8e-3, 5e-4, None, 1e-2, 1e-5, None, 1, 900)
    )


def test_a_card_that_slows_as_it_heats_keeps_its_burst_apart_from_its_sustained_rate():
    card = card_that_reaches(250, 200)
    assert card.tensor_tflops == 312
    assert card.tensor_efficiency == pytest.approx(250 / 312, rel=0.03)
    assert card.sustained_frac == pytest.approx(0.8, rel=0.005)


def test_a_card_that_beats_its_nominal_peak_is_given_a_higher_one():
    card = card_that_reaches(350, 350)
    assert card.tensor_efficiency <= 1
    assert card.tensor_tflops * card.tensor_efficiency == pytest.approx(350, rel=0.03)


def test_what_could_not_be_timed_stays_as_on_the_card_that_it_is_like():
    card, like = card_that_reaches(250, 200), CARDS["a100-80gb"]
    assert (card.attention_frac, card.link_frac) == (like.attention_frac, like.link_frac)
