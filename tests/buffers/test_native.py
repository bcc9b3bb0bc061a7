"""The extension checks its own bounds, whatever the Python layer passes it."""

import random

import numpy as np
import pytest

from workbench._native import buffers as native


def index(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("width", [0, 1, 3, 4, 8, 100, 256, 1001, 5000])
def test_write_wraps_and_gather_equals_indexing(width):
    rng = np.random.default_rng(0)
    column, new = rng.integers(256, size=(2, 5, width), dtype=np.uint8)
    expected = column.copy()
    expected[[3, 4, 0, 1]] = new[:4]
    native.write([column], 5, 3, 4, [[new[:1], new[1:4], new[:0]]])
    out = np.empty((6, width), np.uint8)
    native.gather([column], 5, index(4, 0, 0, 1, 2, 3), [out])
    assert np.array_equal(out, expected[[4, 0, 0, 1, 2, 3]])


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("capacity", "slots", "outs", "error"),
    [
        (4, index(4), [np.empty(1)], IndexError),
        (4, index(-1), [np.empty(1)], IndexError),
        (4, index(2**62), [np.empty(1)], IndexError),
        (5, index(4), [np.empty(1)], ValueError),
        (0, index(), [np.empty(0)], ValueError),
        (4, index(0, 1), [np.empty(1)], ValueError),
        (4, index(0), [], ValueError),
        (4, index(0, 1), [np.empty(4)[::2]], ValueError),
        (4, index(0), [read_only(np.empty(1))], ValueError),
        (4, index(0), [np.empty(1, object)], ValueError),
        (4, np.array([0.5]), [np.empty(1)], TypeError),
    ],
)
def test_gather_refuses(capacity, slots, outs, error):
    with pytest.raises(error):
        native.gather([np.zeros(4)], capacity, slots, outs)


@pytest.mark.parametrize(
    ("start", "count", "sizes"), [(4, 1, [1, 1]), (0, 5, [5, 5]), (0, 2, [2, 3]), (0, 2, [2])]
)
def test_a_refused_write_changes_no_column(start, count, sizes):
    columns = [np.zeros(4), np.zeros(4)]
    with pytest.raises(ValueError):
        native.write(columns, 4, start, count, [[np.ones(size)] for size in sizes])
    assert not np.any(columns)


def test_the_arena_behaves_like_a_dict_and_reuses_its_holes():
    rng, arena, model = random.Random(0), native.Arena(20), {}
    for _ in range(500):
        cells = rng.choices(range(20), k=rng.randrange(5))
        records = [rng.randbytes(rng.choice([0, 1, 7, 100])) for _ in cells]
        arena.write(index(*cells), [np.frombuffer(record, np.uint8) for record in records])
        model.update(zip(cells, records, strict=True))
        sizes = arena.sizes(index(*model))
        out = np.empty(sizes.sum(), np.uint8)
        arena.read(index(*model), out)
        assert sizes.tolist() == [len(record) for record in model.values()]
        assert out.tobytes() == b"".join(model.values())
        assert arena.nbytes <= 1.125 * 20 * 100 + 20 * 16


def test_the_arena_refuses():
    arena = native.Arena(3)
    arena.write(index(0), [np.ones(2)])
    with pytest.raises(IndexError):
        arena.write(index(0, 3), [np.ones(1), np.ones(1)])
    with pytest.raises(ValueError):
        arena.write(index(0, 1), [np.ones(1)])
    with pytest.raises(IndexError):
        arena.read(index(2), np.empty(0))
    with pytest.raises(IndexError):
        arena.sizes(index(-1))
    with pytest.raises(ValueError):
        arena.read(index(0), np.empty(1))
    assert arena.sizes(index(0)).tolist() == [16]


def test_the_tree_refuses():
    for capacity in (0, 2**63):
        with pytest.raises(ValueError):
            native.SumTree(capacity)
    with pytest.raises(ValueError):
        native.SumTree(3).update(index(0, 1), np.ones(1), 3, 0.0, 1.0)
    with pytest.raises(IndexError):
        native.SumTree(3).update(index(3), np.ones(1), 99, 0.0, 1.0)


@pytest.mark.parametrize("wrong", range(6))
def test_scan_refuses_arrays_of_different_sizes(wrong):
    arrays = [np.zeros((2, 3, 1), dtype) for dtype in "fff??f"]
    arrays[wrong] = arrays[wrong][:1]
    with pytest.raises(ValueError, match="sizes differ"):
        native.scan(*arrays, 0.9, 0.9)
