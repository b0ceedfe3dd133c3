"""Every kind of split on real CPU ranks, against one process that trains on the whole batch."""

import pytest

from support import parity

LLAMA = {"model": "llama-tiny", "model_config.num_key_value_heads": 4, "precision": "fp32", "data": "rows.csv"}
GQA = LLAMA | {"model_config.num_key_value_heads": 2}
GPT2, T5 = ({"model": model, "precision": "fp32", "data": "rows.csv"} for model in ("gpt2-tiny", "t5-tiny"))
LORA = GQA | {"adapter": "lora", "lora.target_modules": "all-linear", "lr": 0.03}
BF16 = GQA | {"precision": "bf16"}
EXPERTS = {"model": "mixtral-tiny", "precision": "fp32", "data": "rows.csv", "expert_parallel": 2}
MODE = "cai-hybrid.sequence_parallelism_mode"
# A chunk holds the largest weight and nothing else, so a layer's bias lies in another.
SMALL_CHUNKS = {"gemini.min_chunk_size_m": 0.001, "gemini.search_range_m": 0, "model_config.n_inner": 1024}
SMALL_CHUNKS["lr"] = 1e-3  # at the usual rate this wider model's loss spikes, which magnifies bf16's rounding
PASSES = {"activation_checkpointing": True, "grad_accumulation": 2, "max_grad_norm": 0.5}


def case(engine, work, ranks=2, tensor=1, sequence=1, **more):
    return work | {
        "engine": engine,
        "world_size": ranks,
        "tensor_parallel": tensor,
        "sequence_parallel": sequence,
        **more,
    }


def both_sides(engine):
    return {
        f"{engine} tensor 2": case(engine, GQA, tensor=2),
        f"{engine} tensor 4": case(engine, LLAMA, 4, tensor=4),
        f"{engine} sequence 2": case(engine, GQA, sequence=2),
        f"{engine} sequence 4": case(engine, LLAMA, 4, sequence=4),
        f"{engine} both": case(engine, LLAMA, 4, tensor=2, sequence=2),
        f"{engine} tensor and data": case(engine, GQA, 4, tensor=2, **PASSES),
        f"{engine} sequence and data": case(engine, GQA, 4, sequence=2, **PASSES),
        f"{engine} gpt2": case(engine, GPT2, tensor=2),
        f"{engine} t5": case(engine, T5, tensor=2),
        f"{engine} lora sequence": case(engine, LORA, sequence=2),
    }


def in_stages(engine):
    two, chunked = {"pipeline_parallel": 2}, {"pipeline_parallel": 2, "batch_size": 4, "microbatches": 4}
    return {
        f"{engine} pipeline": case(engine, GQA, **two),
        f"{engine} pipeline gpt2": case(engine, GPT2, **two, **PASSES),
        f"{engine} pipeline and data": case(engine, GQA, 4, **two, **PASSES),
        f"{engine} pipeline and tensor": case(engine, GQA, 4, tensor=2, **two),
        f"{engine} pipeline and tensor gpt2": case(engine, GPT2, 4, tensor=2, **two),
        f"{engine} pipeline and sequence": case(engine, GQA, 4, sequence=2, **two),
        f"{engine} pipeline interleaved": case(engine, GPT2, **chunked, pipeline_schedule="interleaved"),
        f"{engine} pipeline zero-bubble": case(engine, GQA, **chunked, pipeline_schedule="zero-bubble"),
        f"{engine} zero-bubble and tensor": case(engine, GQA, 4, tensor=2, **chunked, pipeline_schedule="zero-bubble"),
        f"{engine} experts": case(engine, EXPERTS),
        f"{engine} experts and data": case(engine, EXPERTS, 4, **PASSES | {"max_grad_norm": 0}),
    }


CASES = {
    "nightly": both_sides("fsdp2")
    | in_stages("fsdp2")
    | {
        "fsdp2 experts in a pipeline": case("fsdp2", EXPERTS, 4, pipeline_parallel=2, **PASSES),
        "fsdp2 zero-bubble checkpointed": case(
            "fsdp2", GQA, pipeline_parallel=2, **PASSES, pipeline_schedule="zero-bubble"
        ),
        "fsdp2 pipeline gpipe": case("fsdp2", GQA, 3, pipeline_parallel=3, batch_size=3, pipeline_schedule="gpipe"),
        "fsdp2 pipeline packed": case("fsdp2", GQA, pipeline_parallel=2, packing=True, loss_chunk_size=5),
        "fsdp2 lora tensor": case("fsdp2", LORA, tensor=2),
        "fsdp2 gpt2 lora tensor": case("fsdp2", GPT2, tensor=2, adapter="lora", lr=0.03),
        "fsdp2 gpt2 ring": case("fsdp2", GPT2, sequence=2, **{"fsdp2.rotate_method": "alltoall"}),
        "deepspeed": case("deepspeed", GQA, 4, sequence=2, **PASSES),
        "deepspeed copies heads": case("deepspeed", GQA, 4, sequence=4, **{"deepspeed.stage": 2}),
        "deepspeed lora": case("deepspeed", LORA, sequence=2),
        "deepspeed gpt2": case("deepspeed", GPT2, sequence=2, loss_chunk_size=5),
    },
    "cai-latest": both_sides("cai-hybrid")
    | in_stages("cai-hybrid")
    | {
        "cai-hybrid zero-bubble zero 1": case(
            "cai-hybrid", BF16, 4, pipeline_parallel=2, pipeline_schedule="zero-bubble", grad_accumulation=2
        ),
        "cai-hybrid pipeline t5": case("cai-hybrid", T5, pipeline_parallel=2),
        "cai-hybrid pipeline zero 1": case("cai-hybrid", GPT2, 4, pipeline_parallel=2, precision="bf16", **PASSES),
        "cai-hybrid ring": case("cai-hybrid", LLAMA, 4, tensor=4, **{MODE: "ring"}),
        "cai-hybrid tensor alone": case("cai-hybrid", GPT2, tensor=2, **{MODE: "none"}),
        "cai-hybrid zero 1": case("cai-hybrid", BF16, 4, tensor=2, **PASSES),
        "cai-hybrid zero 2": case("cai-hybrid", BF16, sequence=2, **PASSES, **{"cai-hybrid.zero_stage": 2}),
        "gemini": case("gemini", BF16, 4, tensor=2, **PASSES | {"max_grad_norm": 0}),
        "gemini gpt2": case("gemini", GPT2, tensor=2, precision="bf16", activation_checkpointing=True),
        "gemini gpt2 small chunks": case("gemini", GPT2, 4, tensor=2, precision="bf16", **SMALL_CHUNKS),
        "gemini t5": case("gemini", T5, tensor=2, precision="bf16"),
    },
}


@pytest.fixture(scope="module")
def trained(python_of, tmp_path_factory):
    launches = (parity.train(cases, python_of(env), tmp_path_factory.mktemp(env)) for env, cases in CASES.items())
    return {name: each for launch in launches for name, each in launch.items()}


@pytest.mark.all
@pytest.mark.parametrize("name", [name for cases in CASES.values() for name in cases])
def test_a_split_trains_as_one_process_does(trained, name):
    trained[name].check()
    settings, effective = (trained[name].case[part] for part in ("settings", "effective"))
    for key in ("tensor_parallel", "sequence_parallel", "pipeline_parallel", "microbatches", "expert_parallel"):
        assert effective.get(key, 1) == settings[key]
    group = settings["tensor_parallel"] * settings["sequence_parallel"] * settings["pipeline_parallel"]
    samples = settings["world_size"] // group * settings["grad_accumulation"] * settings["batch_size"]
    positions = samples * (32 if "t5" in name else 16)
    assert trained[name].rows[0]["train/positions"] == positions
