"""One step of fused AdamW on DTensors, and how many parameters DTensor was asked about in it."""

import json

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from shardbench.worker.patches.virtual_engines import virtual_distinct_shardings

asked, propagate = [], ShardingPropagator.propagate_op_sharding_non_cached


def counted(propagator, schema):
    if "adam" in schema.op.name():
        asked.append(len(schema.args_schema[0]))
    return propagate(propagator, schema)


def step(last_gradient):
    asked.clear()
    plain = [torch.randn(shape) for shape in [(4, 2), (6,)] * 3]
    sharded = [distribute_tensor(each.clone(), mesh, [Shard(0)]) for each in plain]
    for whole, part, placement in zip(plain, sharded, [Shard(0)] * 5 + [last_gradient], strict=True):
        whole.grad = torch.randn_like(whole)
        part.grad = distribute_tensor(whole.grad, mesh, [placement])
    for weights in (plain, sharded):
        torch.optim.AdamW(weights, lr=0.1, fused=True).step()
    return {"asked": list(asked), "same": all(map(torch.equal, plain, (each.full_tensor() for each in sharded)))}


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
ShardingPropagator.propagate_op_sharding_non_cached = counted
virtual_distinct_shardings()
print(json.dumps({"in place": step(Shard(0)), "one must move": step(Replicate())}))
