"""A file of runs on real GPUs becomes settings, and a bad one is refused by its line."""

import json

import pytest

from shardbench.accuracy.runs_file import read_real_runs, unread_columns
from shardbench.schema.errors import BadInput

ROW = {"id": "a", "model": "gpt2", "card": "A100-80GB", "gpus": 16, "engine": "fsdp", "batch_per_gpu": 2}
ROW["seq_len"] = 512


@pytest.fixture
def read(tmp_path):
    def one(delimiter=",", encoding="utf-8", **cells):
        row = ROW | cells
        text = f"{delimiter.join(row)}\r\n{delimiter.join(map(str, row.values()))}\r\n"
        (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
        (run,) = read_real_runs(tmp_path / "runs.csv")
        return run

    return one


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({}, {"device": "virtual:a100-80gb", "world_size": 16, "nodes": 2, "batch_size": 2}),
        ({"card": "NVIDIA H100 80GB HBM3", "gpus_per_node": 4}, {"device": "virtual:h100-80gb", "nodes": 4}),
        ({"sharding": "hybrid"}, {"fsdp.sharding_strategy": "HYBRID_SHARD"}),
        ({"engine": "colossalai", "sharding": "zero2"}, {"engine": "cai-zero2"}),
        ({"engine": "deepspeed", "sharding": "zero1"}, {"deepspeed.stage": 1}),
        ({"master_weights": "none", "offload": "params"}, {"master_weights": "bf16", "offload": "all"}),
        ({"checkpointing": "selective_op"}, {"activation_checkpointing": True, "checkpoint_policy": "selective_op"}),
        ({"adapter": "lora", "adapter_rank": 4, "quantization": "nf4"}, {"lora.r": 4, "quantization": "nf4"}),
        ({"notes": "100 Gb/s per GPU"}, {"network_gb_s": 100}),
        ({"notes": "8x400 Gb/s InfiniBand"}, {"network_gb_s": 400}),
        ({"notes": "3.2 Tb/s"}, {"network_gb_s": 400}),
        ({"engine": "gemini"}, {"engine": "gemini"}),
        ({"notes": "12.5 Gb/s"}, {"network_gb_s": 1.5625}),
        ({"notes": '"2 nodes, 3,200 Gbps"'}, {"network_gb_s": 400}),
        ({"card": "L40S-48GB"}, {"device": "virtual:l40s"}),
        ({"card": "NVIDIA GH200 480GB"}, {"device": "virtual:gh200"}),
        ({"card": "H100-96GB-HBM2e"}, {"device": "virtual:h100-96gb"}),
        ({"gpus": "16.0", "adapter": "lora", "adapter_rank": "4.0"}, {"world_size": 16, "lora.r": 4}),
        ({"seq_len": 4096}, {"model_config.n_positions": 4096}),
    ],
)
def test_cells_become_settings(read, cells, expected):
    flat = read(**cells).settings.flat()
    assert {key: flat[key] for key in expected} == expected


def test_the_results_never_change_the_settings(read):
    blank, measured = read(), read(status="ok", step_time_s=2, peak_reserved_mib=1024)
    assert (blank.status, blank.settings) == (None, measured.settings)
    assert measured.figures == {"step_time_s": 2, "peak_reserved_bytes": 2**30}


def test_columns_that_are_not_read_are_named(read, tmp_path):
    read(checkpoint="full", step_time=2, torch="2.5", blank="", adapter_targets="", status="ok", compile="no")
    assert unread_columns(tmp_path / "runs.csv") == [
        "'checkpoint' (did you mean 'checkpointing'?)",
        "'step_time' (did you mean 'step_time_s'?)",
        "'torch'",
    ]


def test_a_speed_stands_for_a_missing_step_time(read):
    assert read(tokens_per_s_per_gpu=512, grad_accumulation=3).figures == {"step_time_s": 6}


def test_a_shape_is_read_from_the_models_folder(read, tmp_path):
    (tmp_path / "models").mkdir()
    shape = {"model_type": "llama", "num_hidden_layers": 3, "num_attention_heads": 4}
    (tmp_path / "models" / "mine.json").write_text(json.dumps(shape))
    config = read(model="mine").settings.model_config
    assert (config["num_hidden_layers"], config["num_key_value_heads"]) == (3, 4)


@pytest.mark.parametrize(("delimiter", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_spreadsheets_export_is_read(read, delimiter, encoding):
    assert read(delimiter, encoding, source="Zoë").source == "Zoë"


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"card": "TPU"}, "no virtual GPU is the TPU"),
        ({"card": "A100"}, "Write a100-80gb or a100-40gb"),
        ({"card": "RTX A5500"}, "Run `calibrate` on it"),
        ({"engine": "single", "gpus": 8}, "single, and it has 8 GPUs"),
        ({"card": "RTX-3090-48GB"}, "has 24,576 MiB"),
        ({"card": "NVIDIA H100 PCIe 94GB"}, "has 81,559 MiB"),
        ({"engine": "megatron"}, "Choices"),
        ({"gpus": "8.5"}, "gpus"),
        ({"notes": '"12,5 Gb/s"'}, "as in 12.5 Gb/s"),
        ({"offload": "auto"}, "is Gemini's"),
        ({"adapter_rank": 16}, "no adapter"),
    ],
)
def test_a_row_that_cannot_be_expressed_is_kept_with_the_reason(read, cells, words):
    run = read(**cells)
    assert run.settings is None and words in run.left_out


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"step_time_s": "nan"}, "line 2: step_time_s must be blank or a positive number"),
        ({"status": "crashed"}, "line 2: status must be"),
        ({"notes": "a, b"}, "line 2: it has more cells"),
        ({"id": ""}, "it has no id"),
        ({"GPUS": 2}, "the column 'gpus' twice"),
    ],
)
def test_a_bad_file_is_refused(read, cells, words):
    with pytest.raises(BadInput, match=words):
        read(**cells)
