"""The models that are built with no download."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    family: str  # transformers' model_type
    layers: int
    width: int
    heads: int
    feed_forward: int
    head_width: int
    vocabulary: int
    seq_len: int
    hub_id: str | None  # where pretrained weights come from
    fields: dict[str, Any] = field(default_factory=dict)  # further config keys of Llama-like models
    same_shape: str = "(?!)"  # matches the names of the hub's models that have its shape

    def config(self) -> dict[str, Any]:
        """Keyword arguments of the family's transformers config."""
        if self.family == "gpt2":
            last = self.vocabulary - 1
            shape = {"n_layer": self.layers, "n_embd": self.width, "n_head": self.heads, "n_positions": self.seq_len}
            return shape | {"vocab_size": self.vocabulary, "bos_token_id": last, "eos_token_id": last}
        if self.family != "t5":
            shape = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": self.heads}
            shape |= {"intermediate_size": self.feed_forward, "vocab_size": self.vocabulary}
            return {**shape, "tie_word_embeddings": False, **self.fields}
        shape = {"num_layers": self.layers, "d_model": self.width, "num_heads": self.heads, "d_kv": self.head_width}
        return shape | {"d_ff": self.feed_forward, "vocab_size": self.vocabulary, "decoder_start_token_id": 0}


def _gpt2(layers: int, width: int, heads: int, hub: str = "", vocabulary: int = 50257, seq_len: int = 1024) -> Preset:
    hub_id = f"openai-community/{hub}" if hub else None
    return Preset("gpt2", layers, width, heads, 4 * width, width // heads, vocabulary, seq_len, hub_id)


def _t5(layers: int, width: int, heads: int, feed_forward: int, head_width: int, hub: str) -> Preset:
    return Preset("t5", layers, width, heads, feed_forward, head_width, 32128, 512, f"google-t5/{hub}")


def _like_llama(family: str, sizes: str, hub: str | None = None, same_shape: str = "(?!)", **fields: Any) -> Preset:
    """A preset whose `sizes` are layers, width, heads, key-value heads, feed-forward width, vocabulary, positions."""
    layers, width, heads, shared, feed_forward, vocabulary, positions = map(int, sizes.split())
    fields |= {"num_key_value_heads": shared, "max_position_embeddings": positions}
    shape = layers, width, heads, feed_forward, fields.get("head_dim", width // heads), vocabulary
    return Preset(family, *shape, 2048 if hub else 64, hub, fields, same_shape)


def preset_like(hub_id: str) -> str | None:
    return next((name for name, preset in PRESETS.items() if re.search(preset.same_shape, hub_id.lower())), None)


# fmt: off
# The shapes are those of each model's own config.json.
# The tiny vocabularies are odd, as GPT-2's is, so that shards need padding.
PRESETS = {
    "gpt2-tiny": _gpt2(4, 128, 4, vocabulary=1021, seq_len=64),
    "gpt2": _gpt2(12, 768, 12, "gpt2"),
    "gpt2-medium": _gpt2(24, 1024, 16, "gpt2-medium"),
    "gpt2-large": _gpt2(36, 1280, 20, "gpt2-large"),
    "gpt2-xl": _gpt2(48, 1600, 25, "gpt2-xl"),
    "gpt2-10b": _gpt2(50, 4096, 16),
    "gpt2-14b": _gpt2(70, 4096, 16),
    "gpt2-20b": _gpt2(25, 8192, 16),
    "gpt2-24b": _gpt2(30, 8192, 16),
    "gpt2-30b": _gpt2(37, 8192, 16),
    "gpt2-40b": _gpt2(50, 8192, 16),
    "t5-tiny": Preset("t5", 2, 128, 4, 512, 32, 1021, 64, None),
    "t5-small": _t5(6, 512, 8, 2048, 64, "t5-small"),
    "t5-base": _t5(12, 768, 12, 3072, 64, "t5-base"),
    "t5-large": _t5(24, 1024, 16, 4096, 64, "t5-large"),
    "t5-3b": _t5(24, 1024, 32, 16384, 128, "t5-3b"),
    "t5-11b": _t5(24, 1024, 128, 65536, 128, "t5-11b"),
    "llama-tiny": _like_llama("llama", "4 128 4 2 352 1021 4096"),
    "mixtral-tiny": _like_llama("mixtral", "2 128 4 2 192 1021 4096", num_local_experts=4, num_experts_per_tok=2),
    "llama2-7b": _like_llama("llama", "32 4096 32 32 11008 32000 4096", "meta-llama/Llama-2-7b-hf", r"llama-2-7b"),
    "llama3-8b": _like_llama("llama", "32 4096 32 8 14336 128256 131072", "meta-llama/Llama-3.1-8B",
        r"llama-3(\.1)?-8b", rope_theta=5e5, rms_norm_eps=1e-5),
    "llama3-70b": _like_llama("llama", "80 8192 64 8 28672 128256 131072", "meta-llama/Llama-3.1-70B",
        r"llama-3(\.[13])?-70b", rope_theta=5e5, rms_norm_eps=1e-5),
    "mistral-7b": _like_llama("mistral", "32 4096 32 8 14336 32000 32768", "mistralai/Mistral-7B-Instruct-v0.2",
        r"mistral-7b", sliding_window=None),
    "mixtral-8x7b": _like_llama("mixtral", "32 4096 32 8 14336 32000 32768", "mistralai/Mixtral-8x7B-v0.1",
        r"mixtral-8x7b", num_local_experts=8, num_experts_per_tok=2),
    "qwen3-8b": _like_llama("qwen3", "36 4096 32 8 12288 151936 40960", "Qwen/Qwen3-8B", r"qwen3-8b", head_dim=128),
    "qwen3-32b": _like_llama("qwen3", "64 5120 64 8 25600 151936 40960", "Qwen/Qwen3-32B", r"qwen3-32b", head_dim=128),
    "qwen3-30b-a3b": _like_llama("qwen3_moe", "48 2048 32 4 6144 151936 40960", "Qwen/Qwen3-30B-A3B", r"qwen3-30b-a3b",
        head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True),
}

# fmt: on

# Each stands for the largest of its presets that safely fits the machine.
AUTO_PRESETS = {
    "gpt2-auto": ["gpt2-tiny", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"],
    "t5-auto": ["t5-tiny", "t5-small", "t5-base", "t5-large", "t5-3b"],
}

# What `model_config.*` may name for a preset. The controller has no transformers to ask.
_COMMON_KEYS = "vocab_size layer_norm_epsilon tie_word_embeddings bos_token_id eos_token_id pad_token_id "
_LLAMA_KEYS = (
    _COMMON_KEYS.replace("layer_norm_epsilon", "rms_norm_eps")
    + "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act "
    "max_position_embeddings attention_dropout "
)
CONFIG_KEYS = {
    "llama": (_LLAMA_KEYS + "attention_bias mlp_bias").split(),
    "mistral": (_LLAMA_KEYS + "sliding_window").split(),
    "mixtral": (_LLAMA_KEYS + "sliding_window num_local_experts num_experts_per_tok").split(),
    "qwen3": (_LLAMA_KEYS + "attention_bias").split(),
    "qwen3_moe": (_LLAMA_KEYS + "attention_bias num_experts num_experts_per_tok moe_intermediate_size").split(),
    "gpt2": (
        _COMMON_KEYS + "n_positions n_embd n_layer n_head n_inner activation_function resid_pdrop embd_pdrop "
        "attn_pdrop scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn"
    ).split(),
    "t5": (
        _COMMON_KEYS + "d_model d_kv d_ff num_layers num_decoder_layers num_heads dropout_rate feed_forward_proj "
        "relative_attention_num_buckets relative_attention_max_distance decoder_start_token_id"
    ).split(),
}
