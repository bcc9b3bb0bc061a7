"""A batch turned into bytes for another process, and back into tensors that it may write to."""

import io
import json
import multiprocessing
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from workbench.buffers import codec
from workbench.envs.channel import Channel


def with_pickle(tensors):
    return pickle.loads(pickle.dumps(tensors, pickle.HIGHEST_PROTOCOL))


def with_torch_save(tensors):
    file = io.BytesIO()
    torch.save(tensors, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def with_numpy(tensors):
    file = io.BytesIO()
    np.savez(file, **{key: tensor.numpy() for key, tensor in tensors.items()})
    arrays = np.load(io.BytesIO(file.getvalue()), allow_pickle=False)
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def with_safetensors(tensors):
    return safetensors.torch.load(safetensors.torch.save(tensors))


def with_codec(tensors):
    raw = bytearray()
    header = json.dumps(codec.encode(tensors, raw))
    return codec.decode(json.loads(header), raw)


WAYS = {
    "workbench-codec": with_codec,
    "pickle": with_pickle,
    "torch.save": with_torch_save,
    "numpy": with_numpy,
    "safetensors": with_safetensors,
}


@pytest.fixture
def round_trip(side):
    if side != "workbench":
        yield WAYS[side]
        return
    # What carries batches to and from workers. As for the other sides, the pipe is not timed.
    sender, receiver = map(Channel, multiprocessing.Pipe())
    yield lambda tensors: receiver.unpack(sender.pack(tensors))
    receiver.close()
    sender.close()


def transitions():
    shapes = {"observation": 8, "action": 4, "next.observation": 8, "next.reward": 1}
    tensors = {key: torch.randn(256, width) for key, width in shapes.items()}
    return tensors | {f"next.{key}": torch.rand(256, 1) < 0.1 for key in ("done", "terminated")}


def frames():
    pixels = torch.randint(256, (256, 4, 84, 84), dtype=torch.uint8)
    return {"pixels": pixels, "action": torch.randint(6, (256,))}


def replies():
    tensors = {}
    for row, length in enumerate(torch.randint(100, 500, (64,)).tolist()):
        tensors[f"tokens.{row}"] = torch.randint(50_000, (length,))
        tensors[f"masks.{row}"] = torch.rand(length) < 0.5
        tensors[f"log_probs.{row}"] = torch.randn(length)
    return tensors


BATCHES = {"256 transitions": transitions, "256 frames": frames, "64 ragged replies": replies}


@pytest.mark.benchmark(max_time=0.5)
@pytest.mark.parametrize("side", ["workbench", *WAYS])
@pytest.mark.parametrize("batch", BATCHES.values())
def test_round_trip(benchmark, batch, round_trip):
    torch.manual_seed(0)
    tensors = batch()
    benchmark.group = next(name for name, make in BATCHES.items() if make is batch)
    torch.testing.assert_close(benchmark(round_trip, tensors), tensors, rtol=0, atol=0)
