import datetime
import decimal
import errno
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.buffers.helpers import SAMPLERS, STORAGES, column, filled, items, numbers
from workbench.buffers import saving


def carry_on(buffer):
    """Samples, extends and reprioritises, and returns all that was seen."""
    seen = []
    for start in range(25, 37, 4):
        batch = buffer.sample()
        seen += [numbers(batch), buffer.extend(items(start, start + 4)).tolist()]
        if "index" in batch:
            seen += [batch["priority_weight"].tolist(), buffer.priorities.tolist()]
            buffer.update_priority(batch["index"], batch["n"] / 7)
    return [*seen, numbers(buffer[:])]


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_loaded_buffer_carries_on_like_the_original(storage, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 200)
    buffer = filled(25, 14, storage, SAMPLERS[kind]())
    buffer.sample()
    if kind == "prioritized":
        buffer.update_priority([1, 2, 1], [90.0, 0.0, 3.0])
    buffer.save(tmp_path / "a" / "b")
    first, second = (filled(3, 14, storage, SAMPLERS[kind](), seed=9) for _ in range(2))
    first.load(tmp_path / "a" / "b")
    # One after another, so that anything they shared with each other or the file would show.
    assert carry_on(first) == carry_on(buffer) == carry_on(second.load(tmp_path / "a" / "b"))


def test_a_memmap_saves_and_loads_in_its_own_scratch_folder(tmp_path):
    buffer = filled(4, storage=lambda capacity: wb.LazyMemmapStorage(capacity, tmp_path))
    for stop in (6, 8):
        buffer.save(tmp_path)
        buffer.extend(items(90, 99))
        buffer.load(tmp_path).extend(items(stop - 2, stop))
    assert numbers(buffer[:]) == list(range(8))


def test_a_sampler_of_the_saved_kind_takes_the_saved_settings(tmp_path):
    filled(9, sampler=wb.SliceSampler(5)).save(tmp_path)
    sampler = wb.SliceSampler(2)
    assert numbers(filled(0, sampler=sampler).load(tmp_path).sample(5)) == [0, 1, 2, 3, 4]
    assert sampler.slice_len == 5


def test_another_storage_and_sampler_start_afresh_on_the_items(tmp_path):
    filled(14, sampler=wb.PrioritizedSampler()).save(tmp_path)
    groups = filled(0, 10, wb.RaggedTokenStorage, wb.GroupSampler(), None).load(tmp_path)
    assert sorted(numbers(groups.sample())) == list(range(6, 14))
    slices = filled(0, 10, wb.ListStorage, wb.SliceSampler(5)).load(tmp_path)
    assert numbers(slices.sample(5)) == [5, 6, 7, 8, 9]


def test_objects_keep_their_values_and_types(tmp_path):
    values = [
        None,
        [np.str_(""), np.bytes_(b""), np.str_("a")],
        "naïve \ud83d \0",
        {"tensor": [1, (2.5, None)], 3: {"dict": {4}}},
        [2**80, float("inf"), True, b"\xff"],
        [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), decimal.Decimal("0.10")],
        [np.float32(1.5), np.float64(2), np.arange(4).reshape(2, 2).T, torch.tensor(3)],
    ]
    buffer = filled(0)
    buffer.extend(TensorDict(row=column(values), batch_size=[len(values)]))
    buffer.save(tmp_path)
    assert repr(list(filled(0).load(tmp_path)[:]["row"])) == repr(values)


def assert_only_the_earlier_save_is_in(folder):
    assert os.listdir(folder) == ["buffer.zip"]
    assert numbers(filled(0).load(folder)[:]) == [0, 1, 2]


def test_an_object_that_needs_pickle_is_refused(tmp_path):
    buffer = filled(3)
    buffer.save(tmp_path)
    buffer.extend(items(3, 4).set("text", column([range(3)])))
    with pytest.raises(TypeError, match="Under 'text', a range cannot be saved"):
        buffer.save(tmp_path)
    assert_only_the_earlier_save_is_in(tmp_path)


def test_a_full_disk_leaves_the_earlier_save(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    filled(3).save(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="Could not save the buffer") as caught:
        filled(8).save(tmp_path)
    assert caught.value.errno == errno.ENOSPC
    assert_only_the_earlier_save_is_in(tmp_path)


STALLS_IN_MID_SAVE = """
import sys, torch, workbench as wb
from tensordict import TensorDict
from workbench.buffers import saving

buffer = wb.ReplayBuffer(wb.LazyTensorStorage(10))
buffer.extend(TensorDict(x=torch.zeros(10, 100_000), batch_size=[10]))
saving.PART_BYTES, read = 1, buffer.storage.read
def stall(index):
    if index[0] == 5:
        print("halfway", flush=True)
        sys.stdin.read()
    return read(index)
buffer.storage.read = stall
buffer.save(sys.argv[1])
"""


def test_a_kill_in_mid_save_leaves_the_earlier_save(tmp_path):
    filled(3).save(tmp_path)
    command = [sys.executable, "-c", STALLS_IN_MID_SAVE, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"halfway"
        child.kill()
    assert len(os.listdir(tmp_path)) == 2
    filled(0).load(tmp_path).save(tmp_path)
    assert_only_the_earlier_save_is_in(tmp_path)


def test_a_cut_off_or_damaged_file_changes_nothing(tmp_path):
    filled(8, sampler=wb.PrioritizedSampler(alpha=1)).save(tmp_path)
    path, buffer = tmp_path / "buffer.zip", filled(3, sampler=wb.PrioritizedSampler())
    whole = path.read_bytes()
    cuts = [whole[:size] for size in (*range(0, len(whole), 97), len(whole) - 1)]
    flips = [
        whole.replace(b"item 7", b"item 9"),
        whole.replace(np.float32(7.25).tobytes(), b"1234"),
    ]
    for damaged in cuts + flips:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cut off, damaged or not a saved buffer"):
            buffer.load(tmp_path)
    assert (numbers(buffer[:]), buffer.sampler.alpha) == ([0, 1, 2], 0.6)
    assert numbers(buffer.sample()) == numbers(filled(3, sampler=wb.PrioritizedSampler()).sample())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2.*Upgrade workbench"),
        ({"format": "other"}, "its format is 'other'"),
        ({"capacity": 11}, "storage of capacity 11"),
        ({"written": 9}, "do not add up"),
        ({"parts": 2}, "damaged"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(tmp_path, change, message):
    filled(8).save(tmp_path)
    with zipfile.ZipFile(tmp_path / "buffer.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | change)
    with zipfile.ZipFile(tmp_path / "buffer.zip", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    buffer = filled(3)
    with pytest.raises(ValueError, match=message):
        buffer.load(tmp_path)
    assert numbers(buffer[:]) == [0, 1, 2]


def test_a_folder_with_no_save_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no buffer\.zip in"):
        filled(0).load(tmp_path)


def test_format_version_1_still_loads():
    buffer = filled(0, 4, wb.RaggedTokenStorage, wb.PrioritizedSampler())
    buffer.load(Path(__file__).with_name("saved_v1"))
    assert (numbers(buffer[:]), buffer.cursor) == ([4, 5, 2, 3], 2)
    assert (buffer.priorities.tolist(), buffer.sampler.alpha) == ([1, 16, 1, 1], 0.5)
