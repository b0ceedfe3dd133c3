import pytest

from shardbench.config import resolve
from shardbench.config.sweep import load_sweep
from shardbench.schema.errors import BadInput
from shardbench.schema.facts import Machine
from shardbench.schema.naming import swept_keys
from shardbench.schema.presets import preset_like


def cases(text):
    return load_sweep(None, text.split()).cases


def resolved(text):
    return resolve.for_machine(cases(f"model=llama-tiny {text}"), Machine("", 8, 2**34, []))


def test_plain_names_are_one_list_and_joined_ones_sweep():
    def targets(text):
        return [case.lora.arguments()["target_modules"] for case in cases(f"adapter=lora lora.target_modules={text}")]

    assert targets("q_proj,v_proj") == [["q_proj", "v_proj"]]
    assert targets("q_proj+v_proj,all-linear") == [["q_proj", "v_proj"], "all-linear"]


def test_a_sweep_of_what_one_side_lacks_runs_that_side_once():
    assert len(resolve.distinct(resolved("adapter=none,lora lora.r=8,16"))[0]) == 3
    assert len(resolve.distinct(resolved("activation_checkpointing=false,true checkpoint_every=1,2"))[0]) == 3


def test_a_sweep_of_checkpointing_is_of_that_alone():
    assert swept_keys(cases("activation_checkpointing=false,true checkpoint_every=2")) == ["activation_checkpointing"]


def test_accumulation_follows_from_the_global_batch():
    found = resolved("global_batch_size=24 batch_size=2,3,8 world_size=2")
    assert [case.settings.grad_accumulation for case in found[:2]] == [6, 4]
    assert [case.refusal for case in found[:2]] == [None, None] and "not a multiple" in found[2].refusal


def test_each_card_has_its_own_price():
    prices = "price_per_gpu_hour.h200=4 price_per_gpu_hour=1.5"
    found = cases(f"device=virtual:h200,virtual:l40s train_tokens=1.5B {prices}")
    assert [(case.price_per_gpu_hour, case.train_tokens) for case in found] == [(4, 15 * 10**8), (1.5, 15 * 10**8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora.r=4", "no case has adapter=lora"),
        ("checkpoint_every=2", "no case has activation_checkpointing"),
        ("price_per_gpu_hour=2", "no train_tokens"),
        ("train_tokens=1B price_per_gpu_hour.h100=2", "no GPU model 'h100'"),
        ("train_tokens=1B price_per_gpu_hour.h200=2", "no case has device=virtual:h200"),
        ("global_batch_size=8 grad_accumulation=2", "only one of them"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        cases(text)


@pytest.mark.parametrize(
    "text",
    [
        "quantization=nf4",
        "global_batch_size=1e8",
        "master_weights=bf16 precision=fp32",
        "engine=gemini reduce_dtype=fp32",
    ],
)
def test_what_would_train_wrongly_is_unsupported(text):
    assert resolved(text)[0].refusal


def test_a_hub_model_is_matched_with_the_preset_of_its_shape():
    names = ["meta-llama/Meta-Llama-3-8B-Instruct", "meta-llama/Llama-3.3-70B-Instruct", "meta-llama/Llama-3.2-1B"]
    assert list(map(preset_like, names)) == ["llama3-8b", "llama3-70b", None]
