"""A step's saved episodes hold a large data row once, and every episode gets its own back."""

import numpy as np
import pytest

import workbench as wb
from tests.chat.helpers import Scripted
from workbench.chat.ragged import values
from workbench.runs.run import load_batch, save_batch


def episodes(size):
    rows = [
        {"messages": "Hi", "text_of": name * size, "seen": [1], "grid": np.zeros(2)}
        for name in "ab"
    ]
    return wb.episodes(wb.ChatEnv(rows, 4, 2, shuffle=False).rollout(policy=Scripted(["Yes"])))


def test_a_group_takes_the_room_of_one_row(tmp_path):
    save_batch(batch := episodes(200_000), tmp_path)
    assert 400_000 < (tmp_path / "buffer.zip").stat().st_size < 440_000
    assert set(load_batch(tmp_path, 8).keys()) == set(batch.keys()) > {"row"}


@pytest.mark.parametrize("size", [10, 200_000])
def test_a_changed_row_stays_changed_and_loaded_rows_share_nothing(size, tmp_path):
    rows = values(batch := episodes(size), "row")
    rows[1]["seen"][0], rows[6]["grid"][1] = True, 5
    save_batch(batch, tmp_path)
    loaded = values(load_batch(tmp_path, 8), "row")
    assert list(map(repr, loaded)) == [repr(dict(row)) for row in rows]
    assert len({id(row[key]) for row in loaded for key in ("seen", "grid")}) == 16


def test_small_rows_are_where_a_plain_buffer_finds_them(tmp_path):
    save_batch(episodes(1), tmp_path)
    batch = wb.ReplayBuffer(wb.RaggedTokenStorage(8)).load(tmp_path)[:]
    assert [row["text_of"] for row in values(batch, "row")] == [*"aaaabbbb"]


def test_a_row_that_cannot_be_saved_costs_only_the_rows(tmp_path):
    values(batch := episodes(200_000), "row")[3]["seen"] = object()
    save_batch(batch, tmp_path)
    assert set(load_batch(tmp_path, 8).keys()) == set(batch.keys()) - {"row"}
