"""Saves over real checkpoints in each format, and reads back what it saved."""

import shutil
import sqlite3
from pathlib import Path

import numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

state = {"small": torch.arange(5.0), "large": torch.empty(2**24), "last": torch.ones(3)}
state["large"][2**23] = 7


def check(loaded):
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())


torch.save(state, "ckpt/model.pt")
check(torch.load("ckpt/model.pt", weights_only=True))
safetensors.torch.save_file(state, "ckpt/model.safetensors")
check(safetensors.torch.load_file("ckpt/model.safetensors"))
dcp.save(state, checkpoint_id="ckpt/sharded")
dcp.load(loaded := {name: torch.ones_like(tensor) for name, tensor in state.items()}, checkpoint_id="ckpt/sharded")
check(loaded)
numpy.save("ckpt/array.npy", state["large"].numpy())
assert numpy.array_equal(numpy.load("ckpt/array.npy"), state["large"].numpy())

with sqlite3.connect("ckpt/runs.db") as database:
    database.execute("insert into losses values (2)")
assert sqlite3.connect("ckpt/runs.db").execute("select * from losses").fetchall() == [(1,), (2,)]

shutil.rmtree("ckpt/step-1")
names = sorted(path.name for path in Path("ckpt").iterdir())
assert names == ["array.npy", "model.pt", "model.safetensors", "runs.db", "sharded"]
assert sum(torch.utils.data.DataLoader(range(4), num_workers=1)) == 6  # by a socket in TMPDIR, and /dev/shm
