import errno
import os

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import workbench as wb
from tests.buffers.helpers import STORAGES, column, filled, items, numbers

every_storage = pytest.mark.parametrize("storage", STORAGES)


@every_storage
def test_every_dtype_and_layout_comes_back_as_it_went_in(storage, tmp_path):
    base = torch.arange(24).view(4, 3, 2)
    dtypes = "bool uint8 int16 uint32 int64 float16 bfloat16 float64 complex128 float8_e4m3fn"
    data = TensorDict({name: base.to(getattr(torch, name)) for name in dtypes.split()}, [4])
    data["strided"] = base.mT
    data["expanded"] = torch.tensor(2.0, dtype=torch.bfloat16).expand(4, 3)
    data["conjugate"] = (base * 1j).conj()
    data["nothing"] = torch.empty(4, 0)
    data["graph"] = torch.ones(4, requires_grad=True) * 2
    data["shared"] = "one string for the batch"
    buffer = filled(0, 5, storage)
    buffer.extend(data[:3])
    buffer.add(data[3])
    buffer.save(tmp_path)
    for batch in (buffer[:], filled(0, 5, storage).load(tmp_path)[:]):
        assert batch.pop("shared").tolist() == ["one string for the batch"] * 4
        assert set(batch.keys()) == set(data.keys()) - {"shared"}
        for key, got in batch.items():
            assert (got.dtype, got.tolist()) == (data[key].dtype, data[key].tolist())
            assert not got.requires_grad


@pytest.mark.parametrize("storage", [wb.LazyTensorStorage, wb.LazyMemmapStorage])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_leaf_is_copied_alike_by_one_thread_or_several(storage, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    data, buffer = items(0, 8).set("large", torch.randn(8, 200_000)), filled(0, 5, storage)
    buffer.extend(data[:3])
    buffer.extend(list(data[3:4]))
    buffer.extend(data[4:])
    assert numbers(buffer[:]) == [5, 6, 7, 3, 4]
    assert torch.equal(buffer[:]["large"], data["large"][[5, 6, 7, 3, 4]])


@every_storage
def test_tensors_are_copied_in_and_out(storage):
    buffer, data = filled(0, storage=storage), items(1, 5)
    buffer.extend(data[:3])
    buffer.add(data[3])
    for batch in (data, buffer[:], buffer.sample()):
        batch["next", "x"].zero_()
        for tokens in batch["tokens"]:
            tokens.zero_()
    assert numbers(buffer[:]) == [1, 2, 3, 4]


@every_storage
def test_an_array_that_its_owner_reuses_is_copied_too(storage):
    buffer, array = filled(0, storage=storage), np.zeros(2)
    buffer.extend(TensorDict(info=column([array]), batch_size=[1]))
    array += 1
    buffer[0]["info"].fill(2)
    assert buffer[0]["info"].tolist() == [0, 0]


@every_storage
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.exclude(("next", "x")), r"Missing: \('next', 'x'\)"),
        (lambda td: td.set("extra", td["n"]), "Unexpected: 'extra'"),
        (lambda td: td.set("group", td["n"].int()), r"'group' is int32\[\].*int64\[\]"),
        (lambda td: td.set("group", td["n"][:, None]), r"'group' is int64\[.\]"),
        (lambda td: td.set("group", column("abc")), "'group' is object"),
        (lambda td: [td[0], td[1].exclude("n")], "the list's first item. Missing: 'n'"),
        (lambda td: [td[0], td[1].set("n", torch.tensor(0.5))], "'n' is float32"),
        (lambda td: td[0], r"use add\(\)"),
        (lambda td: td.to_dict(), "holds TensorDicts, not dict"),
        (lambda td: [td[0], None], "holds TensorDicts, not NoneType"),
        (lambda td: td.set("n", td["n"].to_sparse()), "sparse"),
        (lambda td: td.empty(), "no keys"),
    ],
)
def test_a_refused_write_changes_nothing(storage, spoil, message):
    buffer = filled(4, 4, storage)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend(spoil(items(4, 7)))
    assert (numbers(buffer[:]), buffer.cursor) == ([0, 1, 2, 3], 0)


@pytest.mark.parametrize("storage", STORAGES[1:])
@pytest.mark.parametrize("shape", [(3, 2), (1, 3), (2, 4)])
def test_a_shape_is_neither_broadcast_nor_reinterpreted(storage, shape):
    buffer = filled(0, storage=storage)
    buffer.add(TensorDict(x=torch.zeros(2, 3)))
    with pytest.raises(ValueError, match=r"other items have float32\[2, 3\]"):
        buffer.add(TensorDict(x=torch.zeros(shape)))


@every_storage
def test_items_keep_their_other_batch_dimensions(storage):
    buffer = filled(0, storage=storage, sampler=wb.PrioritizedSampler())
    buffer.extend(torch.stack([items(0, 3), items(3, 6)]))
    buffer[:]["tokens"][1][1].zero_()
    batch = buffer.sample(40)
    assert batch.batch_size == batch["priority_weight"].shape == (40, 3)
    for row in batch:
        assert numbers(row) == [3 * row["index"][0].item() + t for t in range(3)]


@every_storage
def test_lazy_stacks_empty_batches_and_inference_mode(storage):
    buffer = filled(0, storage=storage)
    assert len(buffer.extend([])) == len(buffer.extend(TensorDict(x=[], batch_size=[0]))) == 0
    with torch.inference_mode():
        buffer.extend(items(0, 2))
    buffer.extend(lazy_stack(list(items(2, 4).unbind(0))))
    assert numbers(buffer[:]) == [0, 1, 2, 3]
    assert not buffer.sample()["n"].is_inference()


def test_a_lazy_stack_loses_no_key_that_only_some_members_have():
    buffer, members = filled(0), [TensorDict(x=0), TensorDict(x=1, y=2)]
    with pytest.raises(ValueError, match=r"Unexpected: \('info', 'y'\)"):
        buffer.extend(TensorDict(info=lazy_stack(members), batch_size=[2]))
    with pytest.raises(ValueError, match="Unexpected: 'y'"):
        buffer.add(lazy_stack(members))
    members[0]["y"] = 3
    buffer.extend(TensorDict(info=lazy_stack(members), batch_size=[2]))
    assert buffer[:]["info", "y"].tolist() == [3, 2]


def test_a_list_storage_takes_whole_episodes_of_any_length(tmp_path):
    buffer = filled(0, storage=wb.ListStorage)
    buffer.add(items(0, 2))
    buffer.add(items(2, 5))
    buffer.save(tmp_path)
    for batch in (buffer[:], filled(0, storage=wb.ListStorage).load(tmp_path)[:]):
        assert [n.tolist() for n in batch["n"]] == [[0, 1], [2, 3, 4]]
        assert batch["text"][0] == ["item 0", "item 1"]


def test_ragged_memory_follows_the_tokens_not_the_longest_row():
    lengths = [10_000] + [100] * 99
    data = TensorDict(tokens=column(torch.arange(n) for n in lengths), batch_size=[100])
    buffer = filled(0, 100, wb.RaggedTokenStorage)
    for _ in range(10):
        buffer.extend(data[:50])
        buffer.extend(data[50:])
        assert 8 * sum(lengths) <= buffer.nbytes <= 1.15 * 8 * sum(lengths)


def test_ragged_leaves_may_be_nested_tensors_and_keep_their_dtype():
    rows = [torch.ones(2, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.bfloat16)]
    buffer = filled(0, storage=wb.RaggedTokenStorage)
    buffer.extend(TensorDict(x=torch.nested.nested_tensor(rows, layout=torch.jagged), batch_size=2))
    with pytest.raises(ValueError, match=r"'x' is float32\[\*\].*bfloat16\[\*\]"):
        buffer.extend(TensorDict(x=column([rows[0], torch.ones(1)]), batch_size=2))
    torch.testing.assert_close(list(buffer[:]["x"]), rows)


def test_a_memmap_larger_than_the_disk_is_refused_and_the_buffer_stays_usable(tmp_path):
    buffer = wb.ReplayBuffer(wb.LazyMemmapStorage(10**7, tmp_path))
    with pytest.raises(OSError, match="Could not reserve 1,000,000,000,000,000 bytes") as caught:
        buffer.add(TensorDict(x=torch.empty(10**8, dtype=torch.uint8)))
    assert (caught.value.errno, len(buffer), os.listdir(tmp_path)) == (errno.ENOSPC, 0, [])
    buffer.add(TensorDict(y=torch.tensor(True)))
    assert buffer.sample(1)["y"].item()


def test_memmaps_can_share_a_folder_and_need_no_fallocate(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    first, second = (wb.ReplayBuffer(wb.LazyMemmapStorage(3, tmp_path / "new")) for _ in range(2))
    first.extend(items(0, 3))
    second.extend(items(3, 6))
    assert numbers(first[:]) + numbers(second[:]) == list(range(6))


def test_a_capacity_beyond_memory_is_a_clear_error():
    with pytest.raises(MemoryError, match="use LazyMemmapStorage"):
        filled(1, 2**61)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_storage_samples_like_a_cpu_one():
    on_gpu = filled(14, storage=lambda capacity: wb.LazyTensorStorage(capacity, device="cuda"))
    batch = on_gpu.sample()
    assert batch["n"].is_cuda
    assert numbers(batch) == numbers(filled(14).sample())
