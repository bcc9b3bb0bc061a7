from workbench.training.batches import Batches


def test_each_pass_has_every_row_once_in_a_new_order():
    source = Batches(range(10), 4)
    drawn = [row for step in range(1, 6) for row in source(step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert len({tuple(drawn[:10]), tuple(drawn[10:]), tuple(range(10))}) == 3


def test_a_batch_follows_from_its_step_and_the_seed():
    assert Batches(range(50), 4)(7) == Batches(range(50), 4)(7) != Batches(range(50), 4, 1)(7)
