"""Replay buffers and return estimators, beside TorchRL, cpprb and a bare copy."""

import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import workbench as wb

pytestmark = pytest.mark.benchmark(max_time=0.3, warmup=True, warmup_iterations=5)

STORAGES = {"tensor": "LazyTensorStorage", "memmap": "LazyMemmapStorage", "list": "ListStorage"}
SAMPLERS = {"random": "RandomSampler", "passes": "SamplerWithoutReplacement", "slices": None}
both_sides = pytest.mark.parametrize("side", ["workbench", "torchrl"])
with_floor = pytest.mark.parametrize("side", ["workbench", "torchrl", "floor"])


def items(count, pixels=(3, 32, 32)):
    image = torch.randint(256, (count, *pixels), dtype=torch.uint8)
    return TensorDict(state=torch.randn(count, 5), pixels=image, batch_size=[count])


def make_buffer(side, capacity, storage="tensor", sampler="random", device=None):
    # TorchRL's plain ReplayBuffer is faster than its TensorDictReplayBuffer, so it is the peer.
    lib = wb if side == "workbench" else pytest.importorskip("torchrl.data")
    if sampler != "slices":
        sampler = getattr(lib, SAMPLERS[sampler])()
    elif lib is wb:
        sampler = wb.SliceSampler(8, traj_key="episode")
    else:
        sampler = lib.SliceSampler(slice_len=8, traj_key="episode", cache_values=True)
    storage = getattr(lib, STORAGES[storage])(capacity, **({"device": device} if device else {}))
    return lib.ReplayBuffer(storage=storage, sampler=sampler, batch_size=256)


def full_buffer(side, storage, sampler):
    buffer, data = make_buffer(side, 10_000, storage, sampler), items(10_000)
    if sampler == "slices":
        data["episode"] = torch.arange(10_000) // 100
    buffer.extend(data)
    return buffer


def full_batches(buffer):
    while True:
        yield from (batch for batch in buffer if len(batch) == 256)


@both_sides
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", ["tensor", "memmap"])
@pytest.mark.parametrize("how", ["sample", "iterate"])
def test_read(benchmark, how, storage, sampler, side):
    benchmark.group = f"buffers: {how} 256, {storage}, {sampler}"
    buffer = full_buffer(side, storage, sampler)
    batch = benchmark(buffer.sample if how == "sample" else full_batches(buffer).__next__)
    assert batch["pixels"].shape[1:] == (3, 32, 32)


@pytest.mark.parametrize("side", ["floor"])
def test_read_floor(benchmark, side):
    benchmark.group = "buffers: sample 256, tensor, random"
    leaves, indices = (
        list(items(10_000).values()),
        itertools.cycle(torch.randint(10_000, (99, 256))),
    )

    def select():
        index = next(indices)
        return [leaf.index_select(0, index) for leaf in leaves]

    assert len(benchmark(select)[0]) == 256


@both_sides
def test_sample_list(benchmark, side):
    benchmark.group = "buffers: sample 256, list, random"
    buffer = full_buffer(side, "list", "random")
    # TorchRL stacks lazily, so both sides are asked for the tensors.
    assert len(benchmark(lambda: list(buffer.sample().values()))[0]) == 256


def bare_copy(data, capacity):
    blocks = [(leaf.repeat_interleave(capacity // len(data), 0), leaf) for leaf in data.values()]
    starts = itertools.cycle(range(0, capacity, len(data)))

    def copy():
        start = next(starts)
        for block, leaf in blocks:
            block[start : start + len(leaf)] = leaf

    return copy


def time_writes(benchmark, side, data, capacity, storage="tensor", stacked=True):
    if side == "floor":
        return benchmark(bare_copy(data, capacity))
    buffer = make_buffer(side, capacity, storage)
    data = data if stacked else [item.clone() for item in data]
    while len(buffer) < capacity:
        buffer.extend(data)
    assert len(benchmark(buffer.extend, data)) == len(data)


@with_floor
@pytest.mark.parametrize("storage", STORAGES)
def test_extend(benchmark, storage, side):
    benchmark.group = f"buffers: extend by 400, {storage}"
    time_writes(benchmark, side, items(400), 10_000, storage)


@with_floor
@pytest.mark.parametrize("form", ["stacked", "unstacked"])
@pytest.mark.parametrize("pixels", [(4, 84, 84), (3, 224, 224)], ids=["84", "224"])
def test_write_images(benchmark, pixels, form, side):
    benchmark.group = f"buffers: write 64 images of {list(pixels)}, {form}"
    time_writes(benchmark, side, items(64, pixels), 1024, stacked=form == "stacked")


def transitions(count):
    return TensorDict(state=torch.randn(count, 8), action=torch.randn(count, 4), batch_size=[count])


@both_sides
@pytest.mark.parametrize("capacity", [10**4, 10**5, 10**6])
def test_extend_then_sample(benchmark, capacity, side):
    benchmark.group = f"buffers: extend then sample, capacity {capacity:,}"
    buffer, data = make_buffer(side, capacity), transitions(256)
    buffer.extend(transitions(capacity))
    assert len(benchmark(lambda: (buffer.extend(data), buffer.sample()))[1]) == 256


@both_sides
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_collector_into_buffer(benchmark, device, side):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    benchmark.group = f"buffers: collect 200 CartPole steps into a buffer, {device}"
    buffer = make_buffer(side, 10_000, device=device)
    options = dict(frames_per_batch=200, storing_device=device)
    if side == "workbench":
        collector = wb.Collector(wb.GymEnv("CartPole-v1"), buffer=buffer, **options)
    else:
        from torchrl.collectors import Collector
        from torchrl.envs import GymEnv

        collector = Collector(GymEnv("CartPole-v1"), replay_buffer=buffer, **options)
    batches = iter(collector)

    def collect():
        next(batches)
        if device == "cuda":
            torch.cuda.synchronize()

    benchmark.pedantic(collect, rounds=8, warmup_rounds=1)
    assert len(buffer) >= 200 and len(buffer) % 200 == 0


def prioritized(side, capacity, make_items):
    """Functions that sample 256 items, and that also update their priorities."""
    data, priority = make_items(capacity), np.random.default_rng(0).random(capacity)
    if side == "workbench":
        buffer = wb.ReplayBuffer(wb.LazyTensorStorage(capacity), wb.PrioritizedSampler(), 256)
        buffer.extend(data)
        sample, update, index = buffer.sample, buffer.update_priority, "index"
    else:
        arrays = data.numpy()
        layout = {key: {"shape": a.shape[1:], "dtype": a.dtype} for key, a in arrays.items()}
        buffer = pytest.importorskip("cpprb").PrioritizedReplayBuffer(capacity, layout, alpha=0.6)
        buffer.add(**arrays)
        sample, update, index = lambda: buffer.sample(256, 0.4), buffer.update_priorities, "indexes"
    update(np.arange(capacity), priority)

    def step():
        batch = sample()
        update(batch[index], priority[:256])
        return batch

    return {"sample": sample, "sample and update": step}


@pytest.mark.parametrize("side", ["workbench", "cpprb"])
@pytest.mark.parametrize("work", ["sample", "sample and update"])
@pytest.mark.parametrize("storage", ["images", *(10**power for power in range(3, 8))])
def test_prioritized(benchmark, storage, work, side):
    if storage == "images":
        benchmark.group = f"buffers: prioritised {work}, 10,000 images"
        run = prioritized(side, 10_000, items)[work]
    else:
        benchmark.group = f"buffers: prioritised {work}, capacity {storage:,}"
        run = prioritized(side, storage, lambda n: TensorDict(state=torch.ones(n, 5), batch_size=n))
        run = run[work]
    assert len(benchmark(run)["state"]) == 256


@pytest.mark.parametrize("side", ["workbench", "torchrl", "torchrl-loop", "floor"])
@pytest.mark.parametrize("shape", [(32, 512, 1), (300, 500, 1)], ids=["32x512", "300x500"])
@pytest.mark.parametrize("estimator", ["gae", "td1", "td_lambda"])
def test_returns(benchmark, estimator, shape, side):
    benchmark.group = f"returns: {estimator} {list(shape)}"
    torch.manual_seed(0)
    reward, value, next_value = torch.randn(3, *shape)
    done = torch.rand(shape) < 0.1
    terminated = done & (torch.rand(shape) < 0.5)
    steps = dict(reward=reward, done=done, terminated=terminated, gamma=0.99)
    steps |= {} if estimator == "td1" else {"lmbda": 0.95}
    if side == "floor":
        result = benchmark(reward.clone)
    elif side == "workbench":
        steps |= {"value": value} if estimator == "gae" else {}
        function = wb.gae if estimator == "gae" else getattr(wb, f"{estimator}_return")
        result = benchmark(function, next_value=next_value, **steps)
    else:
        peer = pytest.importorskip("torchrl.objectives.value.functional")
        steps |= {"state_value": value} if estimator == "gae" else {}
        name = "generalized_advantage" if estimator == "gae" else f"{estimator}_return"
        function = getattr(peer, f"{'vec_' * (side == 'torchrl')}{name}_estimate")
        result = benchmark(function, next_state_value=next_value, **steps)
    assert result[0].isfinite().all()
