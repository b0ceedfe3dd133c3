"""Patches that make Shardformer, which splits a model for ColossalAI, do the same work as the other engines."""

from collections import deque
from types import SimpleNamespace
from typing import Any

import torch

from shardbench.worker.patches import torch_gloo, torch_streams
from virtual_gpu.hooks.registry import patch


def prepare(shard_config: Any, family: str, device: torch.device) -> None:
    if family == "gpt2":  # or it gets a forward pass that must be given the labels. Its logits stay split either way
        shard_config.parallel_output = False
    if family == "gpt2" and shard_config.pipeline_stage_manager:
        shardformer_gpt2_without_loss()
    if shard_config.pipeline_stage_manager and shard_config.pipeline_stage_manager.use_zbv:
        zero_bubble_accumulation()
    if shard_config.enable_flash_attention:
        shardformer_torch_attention()
    if shard_config.sequence_parallelism_mode in ("split_gather", "ring"):
        shardformer_row_biases()
    if shard_config.sequence_parallelism_mode == "ring":
        shardformer_ring_inputs()
    if device.type == "cpu":
        torch_gloo.cpu_gloo_lists()
        cpu_shardformer()
        if shard_config.pipeline_stage_manager:
            torch_gloo.cpu_gloo_messages()


@patch
def shardformer_gpt2_without_loss() -> None:
    """GPT-2's last stage fails without labels, and with them computes a loss beside ours. ColossalAI 0.5."""
    from colossalai.shardformer.modeling import gpt2

    gpt2.dist_cross_entropy = lambda *_, **__: None


@patch
def zero_bubble_accumulation() -> None:
    """Without apex, the zero-bubble schedule drops the weights' gradients of all micro-batches but one. 0.5."""
    from colossalai.pipeline.weight_grad_store import WeightGradStore

    put = WeightGradStore.put

    def put_accumulating(inputs: torch.Tensor, output_gradient: torch.Tensor, weight: Any, product: Any) -> None:
        def accumulate(inputs: torch.Tensor, output_gradient: torch.Tensor, total: torch.Tensor | None = None) -> Any:
            with torch.no_grad():
                gradient = output_gradient.t() @ inputs
                return gradient if total is None else total.add_(gradient)

        put(inputs, output_gradient, weight, accumulate)

    WeightGradStore.put = put_accumulating


@patch
def moe_plugin_in_fp32() -> None:
    """Split experts need ZeRO, which runs in fp32, though this plugin asserts that it does not. ColossalAI 0.5."""
    from colossalai.booster.plugin import MoeHybridParallelPlugin

    configure = MoeHybridParallelPlugin.configure

    def past_the_assertion(plugin: Any, model: Any, *others: Any, **named: Any) -> Any:
        model = configure(plugin, model)[0]
        plugin.precision = "bf16"  # the optimizer's own type was fixed when the plugin was made
        try:
            return configure(plugin, model, *others, **named)
        finally:
            plugin.precision = "fp32"

    MoeHybridParallelPlugin.configure = past_the_assertion


@patch
def shardformer_row_biases() -> None:
    """A row layer's bias is added to a rank's own positions, with no sum of its gradient. ColossalAI 0.5."""
    from colossalai.shardformer import ShardFormer, layer
    from colossalai.shardformer.layer.utils import SeqParallelUtils

    optimize = ShardFormer.optimize

    def optimize_and_mark(*args: Any, **kwargs: Any) -> Any:
        model, shared = optimize(*args, **kwargs)
        for each in model.modules():
            if isinstance(each, layer.GPT2FusedLinearConv1D_Row | layer.Linear1D_Row) and each.bias is not None:
                SeqParallelUtils.marked_as_sp_partial_derived_param(each.bias)
        return model, shared

    ShardFormer.optimize = optimize_and_mark


@patch
def shardformer_saved_parameters() -> None:
    """A split layer saves its parameters, and torch's checkpointing hands back copies. Gemini does not know those,
    and loses its gradient hooks when they are freed. The layer also gathers its weight and its bias one after the
    other, so where they lie in two chunks the second frees the first. ColossalAI 0.5.
    """
    from colossalai.shardformer.layer import _operation
    from colossalai.tensor.colo_parameter import ColoParameter
    from colossalai.tensor.param_op_hook import ColoParamOpHookManager as Hooks

    def keep_parameters(product: Any) -> None:
        forward, backward = product.forward, product.backward

        def remembering(context: Any, inputs: Any, weight: Any, bias: Any, *others: Any) -> Any:
            output = forward(context, inputs, weight, bias, *others)
            context.save_for_backward(inputs)
            context.parameters = weight, bias
            return output

        def with_parameters(context: Any, gradient: Any) -> Any:
            saved = context.saved_tensors[0], *context.parameters
            chunked = [each for each in context.parameters if isinstance(each, ColoParameter)]
            with torch._C.DisableTorchFunction():
                Hooks._trigger_pre_backward(chunked)
                gradients = backward(SimpleNamespace(**vars(context), saved_tensors=saved), gradient)
                Hooks._trigger_post_backward(chunked)
            return gradients

        product.forward, product.backward = staticmethod(remembering), staticmethod(with_parameters)

    keep_parameters(_operation.LinearWithAsyncCommunication)
    keep_parameters(_operation.MatmulWithAsyncCommunication)


@patch
def shardformer_ring_inputs() -> None:
    """The ring keeps the wrong pieces of a layer's input, so the weight's gradient is wrong. ColossalAI 0.5."""
    from colossalai.shardformer.layer import _operation

    ring = _operation._ring_as_gather

    def ring_and_keep(product: Any, process_group: Any, gather_dim: int = 1, **inputs: Any) -> Any:
        pieces: deque[torch.Tensor] = deque()

        def keep(input: torch.Tensor, **others: Any) -> Any:
            pieces.append(input.clone())  # its buffer is used again
            return product(input, **others)

        output = ring(keep, process_group=process_group, gather_dim=gather_dim, **inputs)[0]
        pieces.rotate(process_group.rank())
        return output, {"input": torch.cat([*pieces], gather_dim)}

    _operation._ring_as_gather = ring_and_keep


@patch
def shardformer_torch_attention() -> None:
    """Shardformer's causal attention needs flash-attn, which has no wheel. Else it masks, at twice the work, and fails
    from about 70,000 positions. It is given torch's build of the same kernel, which the other engines run. 0.5.
    """
    from colossalai.kernel import kernel_loader as loaders

    def causal(q: Any, k: Any, v: Any, dropout_p: float, scale: float | None, is_causal: bool, **_: Any) -> Any:
        assert is_causal
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, None, dropout_p, True, scale=scale)

    for kind in ("", "Dao", "ForFloatAndCustomMask"):
        getattr(loaders, f"FlashAttention{kind}Loader").load = lambda loader: causal


@patch
def cpu_shardformer() -> None:
    """Shardformer's forward pass for GPT-2 chooses a CUDA device in every block, and a pipeline fails when it asks
    whether gloo is NCCL. ColossalAI 0.5.
    """
    from colossalai.pipeline import p2p
    from colossalai.shardformer.modeling import gpt2, t5

    torch_streams.redirect_cuda_in(gpt2, t5)
    p2p._check_for_nccl_hccl_backend = lambda group: False
