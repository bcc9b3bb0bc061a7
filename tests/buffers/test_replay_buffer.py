import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.buffers.helpers import SAMPLERS, STORAGES, filled, items, numbers
from workbench._native import buffers as native


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_seed_alone_decides_the_samples(kind):
    def draws(seed, global_seed):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state()
        buffer = filled(14, 20, sampler=SAMPLERS[kind](), seed=seed)
        drawn = [numbers(buffer.sample()) for _ in range(8)]
        assert seed is None or torch.equal(torch.get_rng_state(), before)
        return drawn

    assert draws(1, 0) == draws(1, 5) != draws(2, 0)
    assert draws(None, 0) == draws(None, 0) != draws(None, 5)


def test_transforms_run_in_order_on_the_way_out_only():
    buffer = wb.ReplayBuffer(
        wb.LazyTensorStorage(4), batch_size=2, transform=lambda td: td.set("n", td["n"].add_(1))
    ).append_transform(lambda td: td.set("n", td["n"] * 10))
    buffer.extend(items(3, 4))
    for batch in (buffer.sample(), *itertools.islice(buffer, 3), buffer[[0, 0]]):
        assert batch["n"].tolist() == [40, 40]
    buffer.append_transform(lambda td: None)
    with pytest.raises(TypeError, match="returned None"):
        buffer.sample()


def test_indexing_reads_slots():
    buffer = filled(12)
    assert buffer[1]["text"] == "item 11"
    assert numbers(buffer[1:4]) == numbers(buffer[torch.tensor([1, 2, 3])]) == [11, 2, 3]
    assert buffer[torch.tensor([[0], [2]])]["n"].tolist() == [[10], [2]]
    assert buffer[3:3]["next", "x"].shape == (0, 2)


@pytest.mark.parametrize("index", [4, -1, [0, 9], 2**40])
def test_an_unfilled_slot_cannot_be_read(index):
    with pytest.raises(IndexError, match="the buffer holds 4 items"):
        filled(4)[index]


@pytest.mark.parametrize("kind", SAMPLERS)
def test_an_empty_buffer_says_so(kind):
    buffer = filled(0, sampler=SAMPLERS[kind]())
    for read in (buffer.sample, lambda: next(iter(buffer)), lambda: buffer[:]):
        with pytest.raises(IndexError, match="The buffer is empty"):
            read()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.LazyTensorStorage(0), "capacity must be at least 1, not 0"),
        (lambda: wb.ListStorage(1e6), "capacity must be a whole number, not 1000000.0"),
        (lambda: wb.ReplayBuffer(1000), "storage must be like"),
        (lambda: wb.ReplayBuffer(wb.ListStorage(1), wb.RandomSampler), "sampler must be like"),
        (lambda: wb.ReplayBuffer(filled(0).storage), "belongs to another buffer"),
        (lambda: filled(0, sampler=filled(0).sampler), "belongs to another buffer"),
        (lambda: wb.PrioritizedSampler(alpha=-1), "alpha must be finite and at least 0"),
        (lambda: wb.PrioritizedSampler(10_000, 0.7, 0.9), "alpha must be at most 10, not 10000"),
        (lambda: filled(4)[0, 1], r"one dimension, so \(0, 1\) is no index"),
        (lambda: filled(1).sample(0), "batch_size must be at least 1"),
        (lambda: filled(1, batch_size=None).sample(), "needs a batch size"),
        (lambda: filled(1).update_priority(0, 1.0), "has no priorities"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("part", ["storage", "sampler"])
def test_a_part_cannot_be_swapped_under_the_items(part):
    buffer = filled(3)
    with pytest.raises(AttributeError, match=f"{part} cannot be replaced"):
        setattr(buffer, part, getattr(filled(0, sampler=wb.PrioritizedSampler()), part))
    assert set(numbers(buffer.sample(50))) == {0, 1, 2}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_a_buffer_points_to_saving(duplicate):
    with pytest.raises(TypeError, match=r"Use save\(\) and load\(\)"):
        duplicate(filled(3))


def test_clearing_ends_a_pass():
    buffer = filled(10, sampler=wb.SamplerWithoutReplacement())
    batches = iter(buffer)
    next(batches)
    buffer.clear()
    buffer.extend(items(0, 1))
    with pytest.raises(RuntimeError, match="cleared or loaded"):
        next(batches)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_an_interrupt_in_mid_write_leaves_no_torn_item(kind, monkeypatch):
    buffer, twin = (filled(10, 10, wb.RaggedTokenStorage, SAMPLERS[kind]()) for _ in range(2))
    write = native.write

    def interrupted(*args):
        write(*args)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(native, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        buffer.extend(items(10, 14))
    twin.extend(items(10, 14))
    assert numbers(buffer[:]) == numbers(twin[:])
    assert numbers(buffer.sample(12)) == numbers(twin.sample(12))


@pytest.mark.parametrize(("storage", "kind"), list(zip(STORAGES, SAMPLERS, strict=True)))
def test_threads_that_write_and_sample_see_only_whole_items(storage, kind):
    buffer = filled(21, 21, storage, SAMPLERS[kind](), 6)
    batches = [items(start, start + 3) for start in range(21, 471, 3)]
    start = threading.Barrier(3)

    def collect():
        start.wait()
        for batch in batches:
            buffer.extend(batch)

    def train():
        start.wait()
        for _ in range(100):
            batch = buffer.sample()
            numbers(batch)
            if kind == "prioritized":
                buffer.update_priority(batch["index"], batch["n"] + 1)

    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(work) for work in (collect, train, train)]:
            future.result()
    assert sorted(numbers(buffer[:])) == list(range(450, 471))
