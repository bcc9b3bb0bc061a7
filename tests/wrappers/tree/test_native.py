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


def run(kernel, *inputs, like):
    """The kernel's results, which start as NaN so that a missed entry shows."""
    outs = [np.full(np.shape(each), np.nan, np.float32) for each in like]
    kernel(*inputs, *outs)
    return outs


@pytest.fixture(params=native.forms())
def form(request):
    return request.param


@pytest.mark.parametrize("layout", ["CCC", "CFC", "FCC", "FFF"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(0, 3, 2), (1, 1, 1), (8, 33, 7), (17, 64, 96), (37, 50, 401), (260, 9, 70), (7, 700, 190)],
)
def test_matmul(m, k, n, layout, form):
    arrays = normal(m, k), normal(k + 1, n)[1:], normal(m, n)
    a, b, start = (np.array(x, order=order) for x, order in zip(arrays, layout, strict=True))
    for add in (False, True):
        outs = [np.copy(start), np.copy(start)]
        for threads, out in zip((1, 3), outs, strict=True):
            native.Kernels(threads, form).matmul(a, b, out, add)
        np.testing.assert_allclose(outs[0], a.astype(float) @ b + add * start, atol=2e-6 * k + 1e-6)
        assert np.array_equal(*outs)


def test_threads_may_call_the_kernels_at_once():
    weight, inputs = normal(500, 40), [normal(n, 40) for n in range(1, 30)] * 10

    def linear(x, threads=4):
        out = np.empty((len(x), 500), np.float32)
        native.Kernels(threads).matmul(x, weight.T, out, False)
        return out

    with ThreadPoolExecutor(3) as pool:
        for x, out in zip(inputs, pool.map(linear, inputs), strict=True):
            assert np.array_equal(out, linear(x, 1))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(1, 1, 5), (6, 2, 64), (4, 4, 84)])
def test_attend(heads, kv_heads, dim, form):
    paths = [[3], [0, 1, 2, 9], [8, 7, 6, 5, 4, 3, 2] * 3]
    query, keys = normal(3, heads, dim), normal(10, kv_heads, dim)
    values = normal(11, kv_heads, dim)[1:]
    inputs = query, keys, values, np.concatenate(paths), np.array([0, 1, 5, 26]), 0.3
    (out,) = run(native.Kernels(2, form).attend, *inputs, like=[query])
    for row, path in enumerate(paths):
        for head in range(heads):
            shared = head // (heads // kv_heads)
            weights = np.exp(0.3 * keys[path, shared] @ query[row, head])
            wanted = weights @ values[path, shared] / weights.sum()
            np.testing.assert_allclose(out[row, head], wanted, atol=1e-5)


def slope(function, x, direction):
    """The derivative along ``direction``, by a complex step, which is exact to rounding."""
    return function(x + 1e-20j * direction.astype(float)).imag * 1e20


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (70, 37), (33, 64)])
def test_rms_norm(rows, width, form):
    def plain(x, weight):
        return weight * x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)

    kernels = native.Kernels(2, form)
    (x, grad, way), weight = normal(3, rows, width), normal(width)
    (out,) = run(kernels.rms_norm, x, weight, 0.1, like=[x])
    np.testing.assert_allclose(out, plain(x.astype(float), weight), atol=1e-5)
    parts = x[:: native.NORM_ROWS]
    x_grad, parts = run(kernels.rms_norm_backward, x, weight, 0.1, grad, like=[x, parts])
    wanted = (grad * slope(lambda x: plain(x, weight), x, way)).sum(-1)
    np.testing.assert_allclose((x_grad * way).sum(-1), wanted, atol=1e-4)
    np.testing.assert_allclose(parts.sum(0), (grad * plain(x, 1)).sum(0), atol=1e-4)


@pytest.mark.parametrize("dim", [2, 42, 64])
def test_rotate(dim, form):
    x, angles = normal(35, 3, dim), np.tile(normal(35, dim // 2), 2)
    for way in (1, -1):
        inputs = x, np.cos(angles), np.sin(angles), way
        (out,) = run(native.Kernels(2, form).rotate, *inputs, like=[x])
        low, high = np.split(x, 2, -1)
        turned = (low + 1j * high) * np.exp(way * 1j * angles[:, None, : dim // 2])
        np.testing.assert_allclose(out, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)


def test_swiglu(form):
    def silu(x):
        return x / (1 + np.exp(-x))

    kernels, (up, grad) = native.Kernels(2, form), normal(2, 9001)
    gate = np.linspace(-120, 120, 9001, dtype=np.float32)
    exact = gate.astype(float)
    (out,) = run(kernels.swiglu, gate, up, like=[up])
    np.testing.assert_allclose(out, silu(exact) * up, rtol=1e-6, atol=1e-30)
    gate_grad, up_grad = run(kernels.swiglu_backward, gate, up, grad, like=[up, up])
    np.testing.assert_allclose(up_grad, grad * silu(exact), rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(gate_grad, grad * up * slope(silu, exact, np.ones(1)), atol=2e-5)
    assert np.isnan(run(kernels.swiglu, gate * np.nan, up, like=[up])).all()


KERNELS = native.Kernels(1)


def attend(path, offsets):
    query, cache = normal(1, 2, 8), normal(4, 1, 8)
    run(KERNELS.attend, query, cache, cache, np.array(path), np.array(offsets), 1.0, like=[query])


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
        lambda tree: native.Kernels(0),
        lambda tree: native.Kernels(1, "abacus"),
        lambda tree: KERNELS.matmul(normal(2, 3), normal(4, 2), normal(2, 2), False),
        lambda tree: KERNELS.matmul(normal(2, 3), normal(3, 2), np.zeros((2, 2)), False),
        lambda tree: KERNELS.swiglu(normal(4), normal(4), normal(3)),
        lambda tree: KERNELS.swiglu(normal(4), normal(4), normal(8)[::2]),
        lambda tree: KERNELS.rms_norm(normal(2, 3), normal(2), 0.1, normal(2, 3)),
        lambda tree: KERNELS.rotate(normal(2, 1, 4), normal(1, 4), normal(1, 4), 1, normal(8)),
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
