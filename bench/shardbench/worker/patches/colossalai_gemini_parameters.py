"""A patch that lets Gemini train a model which computes with its parameters directly, as recurrent models do."""

from typing import Any

import torch

from virtual_gpu.hooks.registry import patch

_OPERATORS = ("__rsub__", "__rtruediv__", "__pow__", "__rpow__", "__matmul__", "__rmatmul__")


@patch
def gemini_bare_parameters() -> None:
    """Gemini gathers a parameter for one operator, and may then free it. All versions.

    It does not see Python's own operators, as in RWKV's `1 - weight`, nor a later use of a view, as of Mamba's
    `D[None, :, None]`. Both would read freed memory. So those operators gather too, and a view becomes a copy.
    """
    from colossalai.tensor import colo_parameter
    from colossalai.tensor.param_op_hook import ColoParamOpHookManager

    colo_parameter.WHITE_LIST_FUNCS.update(getattr(torch.Tensor, name) for name in _OPERATORS)
    call = colo_parameter.ColoParameter.__torch_function__.__func__

    def call_and_copy(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(cls, function, types, args, kwargs)
        if not ColoParamOpHookManager.has_hook() or colo_parameter.is_no_hook_op(function):
            return result
        is_view = (
            args and torch.is_tensor(result) and isinstance(args[0], cls) and torch._C._is_alias_of(result, args[0])
        )
        return result.clone() if is_view else result

    colo_parameter.ColoParameter.__torch_function__ = classmethod(call_and_copy)
