"""The limits of a model's sizes, under the names that transformers' families give them."""

from typing import Any

from shardbench.schema.errors import BadInput

MOST_LAYERS, MOST_EXPERTS, _MOST_WIDTH = 1024, 4096, 2**31

_LAYERS = (
    "n_layer n_layers num_layers num_hidden_layers num_encoder_layers num_decoder_layers encoder_layers decoder_layers"
)
_WIDTHS = (
    "vocab_size hidden_size n_embd n_embed d_model n_inner d_ff d_inner dff ffn_dim ffn_hidden_size intermediate_size "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size word_embed_proj_dim n_head n_heads num_heads "
    "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads d_kv head_dim "
    "n_positions max_position_embeddings relative_attention_num_buckets relative_attention_max_distance state_size "
    "conv_kernel expand"
)
_EXPERTS = "num_experts num_local_experts n_routed_experts num_experts_per_tok"  # a dense member of a family has none
_RANGES = {
    **dict.fromkeys(_LAYERS.split(), (1, MOST_LAYERS)),
    **dict.fromkeys(_WIDTHS.split(), (1, _MOST_WIDTH)),
    **dict.fromkeys(_EXPERTS.split(), (0, MOST_EXPERTS)),
}


def check_size(what: str, key: str, value: Any) -> None:
    """Refuse an impossible size, calling it `what`. Null is the model's default, and a list has one per layer."""
    if key not in _RANGES or value is None or isinstance(value, list):
        return
    least, most = _RANGES[key]
    if type(value) is not int or not least <= value <= most:
        raise BadInput(f"{what} cannot be {value!r}: it must be a whole number from {least} to {most:,}.")
