"""The compiled tree and kernels, against plain Python and NumPy."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from workbench._native import tree as native


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_is_the_set_of_prefixes(seed):
    rng, tree, prefixes = random.Random(seed), native.PrefixTree(), {}
    for _ in range(12):
        row = [rng.randrange(3) for _ in range(rng.randrange(1, 9))]
        wanted = [prefixes.setdefault(tuple(row[: n + 1]), len(prefixes)) for n in range(len(row))]
        assert tree.insert(np.array(row)).tolist() == wanted
        assert tree.child(wanted[-1], 7) == prefixes.setdefault((*row, 7), len(prefixes))
    start = rng.randrange(len(tree))
    stop = rng.randrange(start, len(tree)) + 1
    chosen = list(prefixes)[start:stop]
    paths = [[prefixes[p[: n + 1]] for n in range(len(p))] for p in chosen]
    assert tree.tokens(start, stop).tolist() == [prefix[-1] for prefix in chosen]
    assert tree.depths(start, stop).tolist() == [len(prefix) - 1 for prefix in chosen]
    flat, offsets = tree.paths(start, stop)
    assert [part.tolist() for part in np.split(flat, offsets[1:-1])] == paths
    keys, depths, visible = tree.block(start, stop)
    assert [keys[row].tolist() for row in visible] == paths
    assert depths.tolist() == tree.depths(0, len(tree))[keys].tolist()


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(0, 3, 2), (1, 1, 1), (8, 33, 7), (9, 64, 96), (37, 50, 1001)]
)
def test_linear(rows, inputs, outputs, portable):
    x, weight = normal(1, rows, inputs), normal(outputs, inputs)
    out = native.linear(x, weight, 3, portable)
    np.testing.assert_allclose(out, x.astype(float) @ weight.T, atol=2e-5)
    assert np.array_equal(out, native.linear(x, weight, 1, portable))


def test_threads_may_call_the_kernels_at_once():
    weight, inputs = normal(500, 40), [normal(n, 40) for n in range(1, 30)] * 20
    with ThreadPoolExecutor(3) as pool:
        for x, out in zip(
            inputs, pool.map(lambda x: native.linear(x, weight, 4), inputs), strict=True
        ):
            assert np.array_equal(out, native.linear(x, weight, 1))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(1, 1, 5), (6, 2, 64), (4, 4, 40)])
def test_attend(heads, kv_heads, dim, portable):
    paths = [[3], [0, 1, 2, 9], [8, 7, 6, 5, 4, 3, 2]]
    query, keys, values = (
        normal(3, heads, dim),
        normal(10, kv_heads, dim),
        normal(11, kv_heads, dim)[1:],
    )
    out = native.attend(
        query, keys, values, np.concatenate(paths), np.array([0, 1, 5, 12]), 0.3, 2, portable
    )
    for row, path in enumerate(paths):
        for head in range(heads):
            shared = head // (heads // kv_heads)
            weights = np.exp(0.3 * keys[path, shared] @ query[row, head])
            wanted = weights @ values[path, shared] / weights.sum()
            np.testing.assert_allclose(out[row, head], wanted, atol=1e-5)


def attend(path, offsets):
    cache = normal(4, 1, 8)
    return native.attend(normal(1, 2, 8), cache, cache, np.array(path), np.array(offsets), 1.0, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: tree.insert(np.array([5, -1])),
        lambda tree: tree.insert(np.array([2**31])),
        lambda tree: tree.child(2, 0),
        lambda tree: tree.child(-2, 0),
        lambda tree: tree.block(0, 3),
        lambda tree: tree.paths(-1, 1),
        lambda tree: tree.tokens(2, 1),
        lambda tree: native.linear(normal(2, 3), normal(2, 4), 1),
        lambda tree: native.linear(normal(2, 3), normal(2, 3), 0),
        lambda tree: attend([4], [0, 1]),
        lambda tree: attend([-1], [0, 1]),
        lambda tree: attend([1], [0, 2]),
        lambda tree: attend([1], [1, 1]),
    ],
)
def test_what_is_out_of_bounds_raises_and_changes_nothing(call):
    tree = native.PrefixTree()
    tree.insert(np.array([1, 2]))
    with pytest.raises((ValueError, IndexError)):
        call(tree)
    assert len(tree) == 2
