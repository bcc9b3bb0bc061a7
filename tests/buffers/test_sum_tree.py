import math

import pytest
import torch

import workbench as wb


@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 64, 65, 1000])
def test_search_equals_searching_the_running_sum(capacity):
    torch.manual_seed(capacity)
    tree, plain = wb.SumTree(capacity), torch.zeros(capacity, dtype=torch.float64)
    for _ in range(20):
        index, priority = torch.randint(capacity, (9,)), torch.randint(3, (9,)).double()
        priority[-1] = 5
        tree.update(index, priority)
        for i, p in zip(index, priority, strict=True):
            plain[i] = p
        assert (tree.total, tree.smallest) == (plain.sum(), plain[plain > 0].min())
        assert torch.equal(tree[torch.arange(capacity)], plain)
        mass = torch.arange(0, tree.total, 0.5, dtype=torch.float64)
        assert torch.equal(tree.search(mass), torch.searchsorted(plain.cumsum(0), mass, right=True))
        assert tree.search(tree.total) == plain.nonzero().max()


def test_rounding_never_gives_an_empty_slot_and_does_not_build_up():
    torch.manual_seed(0)
    tree, everything = wb.SumTree(777), torch.arange(777)
    for _ in range(500):
        priority = 10 ** (60 * torch.rand(100, dtype=torch.float64) - 30)
        tree.update(torch.randint(777, (100,)), priority * (torch.rand(100) < 0.3))
        edges = tree[everything].cumsum(0)
        mass = torch.cat([edges, edges.nextafter(0 * edges), edges.nextafter(2 * edges)])
        assert (tree[tree.search(mass.clamp(max=tree.total))] > 0).all()
    tree.update(everything, 0.0)
    assert (tree.total, tree.smallest) == (0, math.inf)
    tree.update(300, 1e-300)
    assert tree.search(torch.tensor([0, 1e-300], dtype=torch.float64)).tolist() == [300, 300]


@pytest.mark.parametrize(
    ("index", "priority", "error"),
    [
        ([0, 1], [2.0, math.nan], ValueError),
        ([0, 1], [2.0, math.inf], ValueError),
        ([0, 1], [2.0, -1.0], ValueError),
        ([0, 1], [1e308, 1e308], ValueError),
        ([0, 1], [2.0], ValueError),
        ([0, 3], [2.0, 2.0], IndexError),
        ([0, -1], [2.0, 2.0], IndexError),
        ([0.0], [2.0], TypeError),
        ([True, False], [2.0, 2.0], TypeError),
    ],
)
def test_a_bad_update_changes_nothing(index, priority, error):
    tree = wb.SumTree(3)
    tree.update(torch.arange(3), torch.ones(3))
    with pytest.raises(error):
        tree.update(torch.tensor(index), torch.tensor(priority, dtype=torch.float64))
    assert (tree.total, tree[torch.arange(3)].tolist()) == (3, [1, 1, 1])


@pytest.mark.parametrize("mass", [-0.1, 2.1, math.nan])
def test_a_mass_outside_the_total_is_refused(mass):
    tree = wb.SumTree(3)
    with pytest.raises(ValueError, match="Every priority"):
        tree.search(0.0)
    tree.update(1, 2.0)
    with pytest.raises(ValueError, match="from 0 to 2"):
        tree.search(torch.tensor([mass]))


def test_the_total_may_be_rounded_to_float32():
    tree = wb.SumTree(4)
    tree.update([0, 2], [0.05, 0.05])
    assert torch.tensor(tree.total).item() > tree.total
    assert tree.search(torch.tensor([0, tree.total])).tolist() == [0, 2]
    assert tree.search(torch.tensor(tree.total)).tolist() == 2
    with pytest.raises(ValueError, match="A mass must be"):
        tree.search(torch.tensor(tree.total).double())


def test_arguments_of_any_shape_dtype_and_stride():
    tree = wb.SumTree(4)
    priority = torch.tensor([[1.0], [3.0]], dtype=torch.bfloat16, requires_grad=True)
    tree.update(torch.arange(4, dtype=torch.int32)[::2], priority)
    assert tree.search(torch.tensor([[0.0, 0.5], [1.0, 4.0]]).T).tolist() == [[0, 2], [0, 2]]
    assert tree.search(torch.empty(0)).shape == (0,)
