from dataclasses import replace

import pytest

from shardbench.config.model_checks import model_refusal
from shardbench.schema.errors import BadInput
from shardbench.schema.model_facts import ModelFacts
from shardbench.schema.model_sizes import check_size
from shardbench.schema.settings import Settings

CAUSAL = ModelFacts(10**6, 64, 40, ["eager"], ["torch"])


def refusal(model=CAUSAL, **settings):
    return model_refusal(Settings(**{"attention": "eager", "seq_len": 8, "world_size": 2} | settings), model)


def test_target_len_is_held_to_the_positions_of_a_decoder():
    paired = replace(CAUSAL, max_target_positions=40)
    assert "target_len=41 is more than the 40 positions" in refusal(paired, target_len=41)
    assert refusal(paired, target_len=40) is refusal(CAUSAL, target_len=41) is None


def test_packing_is_refused_where_the_rows_would_see_each_other():
    recurrent, chunked = replace(CAUSAL, packing_obstacle="it is recurrent"), replace(CAUSAL, attention_chunk=8)
    assert "since it is recurrent: use packing=false" in refusal(recurrent, packing=True)
    assert "use seq_len=8" in refusal(chunked, packing=True, seq_len=9)
    assert refusal(recurrent) is refusal(chunked, packing=True) is refusal(chunked, seq_len=9) is None


@pytest.mark.parametrize("key", ["layerdrop", "decoder_layerdrop"])
@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 2), ("gemini", 1), ("ddp", 1)])
def test_layerdrop_is_refused_where_an_engine_would_wait_for_a_skipped_layer(key, engine, ranks):
    assert f"model_config.{key} skips layers" in refusal(engine=engine, world_size=ranks, model_config={key: 0.5})
    assert refusal(engine=engine, world_size=ranks, model_config={key: 0}) is None
    assert refusal(engine="fsdp", world_size=1, model_config={key: 0.5}) is None


@pytest.mark.parametrize(
    ("key", "value"),
    [("n_layer", -1), ("n_layer", 1025), ("num_layers", 0), ("d_ff", 0), ("n_head", 2.5), ("num_local_experts", 10**6)],
)
def test_a_size_out_of_range_is_bad_input(key, value):
    with pytest.raises(BadInput, match=f"it cannot be {value}: it must be a whole number from"):
        check_size("it", key, value)
