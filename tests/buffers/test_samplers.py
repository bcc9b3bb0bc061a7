import math

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tensordict import TensorDict

import workbench as wb
from tests.buffers.helpers import filled, items, numbers


def counter(count, capacity, sampler, batch_size=None, **leaves):
    buffer = wb.ReplayBuffer(wb.LazyTensorStorage(capacity), sampler, batch_size, seed=0)
    buffer.extend(TensorDict({"n": torch.arange(count), **leaves}, [count]))
    return buffer


def assert_frequencies(drawn, odds):
    """``odds`` maps each value that may be drawn to its relative chance."""
    values, counts = np.unique(np.asarray(drawn), return_counts=True)
    assert values.tolist() == sorted(odds)
    expected = np.array([odds[value] for value in values.tolist()], float)
    assert chisquare(counts, expected / expected.sum() * counts.sum()).pvalue > 0.01


def test_random_draws_are_uniform_over_the_filled_slots():
    drawn = counter(50, 80, wb.RandomSampler()).sample(50_000)["n"]
    assert_frequencies(drawn, dict.fromkeys(range(50), 1))


def test_a_pass_starts_anywhere_with_equal_chance():
    buffer = counter(10, 10, wb.SamplerWithoutReplacement(), 10)
    assert_frequencies([buffer.sample()["n"][0] for _ in range(1000)], dict.fromkeys(range(10), 1))


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_a_pass_repeats_nothing(drop_last, sizes):
    buffer = filled(10, sampler=wb.SamplerWithoutReplacement(drop_last))
    sampled = [[buffer.sample() for _ in sizes] for _ in range(2)]
    buffer.sample()  # iteration makes a whole pass, wherever sample() has got to
    for batches in (*sampled, list(buffer), list(buffer)):
        assert [len(batch) for batch in batches] == sizes
        assert len({n for batch in batches for n in numbers(batch)}) == sum(sizes)


def test_an_unshuffled_pass_is_in_slot_order():
    buffer = filled(6, sampler=wb.SamplerWithoutReplacement(shuffle=False))
    assert [numbers(batch) for batch in buffer] == [[0, 1, 2, 3], [4, 5]]


def test_drop_last_with_too_few_items_is_an_error_not_an_empty_pass():
    with pytest.raises(ValueError, match="3 items, too few for a batch of 4"):
        list(filled(3, sampler=wb.SamplerWithoutReplacement(drop_last=True)))


def test_prioritized_frequencies_and_weights_follow_the_paper():
    buffer = counter(70, 100, wb.PrioritizedSampler(alpha=0.7, beta=0.5, eps=0.1))
    buffer.update_priority(torch.arange(70), torch.arange(70) % 9)
    chance = (torch.arange(70.0) % 9 + 0.1) ** 0.7
    chance /= chance.sum()
    assert_frequencies(buffer.sample(100_000)["n"], dict(enumerate(chance.tolist())))
    for beta in (0.5, 1.0):
        buffer.sampler.beta = beta
        batch, weight = buffer.sample(200), (70 * chance) ** -beta
        assert torch.equal(batch["index"], batch["n"])
        torch.testing.assert_close(batch["priority_weight"], (weight / weight.max())[batch["n"]])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0, -1e-12, 1e308])
def test_a_bad_priority_changes_nothing(bad):
    buffer, twin = (filled(4, sampler=wb.PrioritizedSampler(alpha=1)) for _ in range(2))
    with pytest.raises(ValueError, match="priority must be"):
        buffer.update_priority([0, 1], [50.0, bad])
    for each in (buffer, twin):
        each.extend(items(4, 5))
    assert buffer.priorities.tolist() == [1] * 5
    assert numbers(buffer.sample(30)) == numbers(twin.sample(30))


def test_an_unfilled_slot_cannot_be_given_a_priority():
    buffer = filled(4, sampler=wb.PrioritizedSampler())
    with pytest.raises(IndexError, match="Index 4 is out of range"):
        buffer.update_priority([0, 4], 9.0)
    assert buffer.priorities.tolist() == [1] * 4


@pytest.mark.parametrize("eps", [0.0, 1e-8])
def test_all_zero_priorities_sample_uniformly(eps):
    buffer = counter(6, 10, wb.PrioritizedSampler(eps=eps))
    buffer.update_priority(torch.arange(6), torch.zeros(6))
    batch = buffer.sample(6000)
    assert_frequencies(batch["n"], dict.fromkeys(range(6), 1))
    assert (batch["priority_weight"] == 1).all()


def test_alpha_is_applied_once_to_a_new_item():
    buffer = filled(2, sampler=wb.PrioritizedSampler(alpha=0.5, eps=0))
    buffer.update_priority(0, 16.0)
    slot = buffer.add(items(2, 3)[0])
    assert buffer.sampler._tree.get(np.array([slot])).tolist() == [4]


def test_the_keys_that_a_prioritized_sample_adds_hide_no_data():
    with pytest.raises(ValueError, match="cannot have 'index'"):
        counter(3, 3, wb.PrioritizedSampler(), index=torch.zeros(3))


def test_a_slice_wraps_round_the_storage_but_not_across_the_cursor():
    for step in (1, 7, 14):
        buffer = wb.ReplayBuffer(wb.LazyTensorStorage(10), wb.SliceSampler(3), seed=0)
        episode = TensorDict(
            {"n": torch.arange(14), ("next", "done"): torch.zeros(14, 1) > 0}, [14]
        )
        for part in episode.split(step):
            buffer.extend(part)
        slices = buffer.sample(9000)["n"].view(-1, 3)
        assert (slices.diff() == 1).all()
        assert_frequencies(slices[:, 0], dict.fromkeys(range(4, 12), 1))


@pytest.mark.parametrize(
    "leaves",
    [
        {"episode": torch.tensor([7, 7, 7, 7, 0, 0, 7, 7, 7])},
        {"next": {"done": torch.tensor([0, 0, 0, 1, 0, 1, 0, 0, 0]).bool()}},
        {
            "collector": {"traj_ids": torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 1])},
            "next": {"done": torch.arange(9) == 5},
        },
    ],
)
def test_a_slice_stays_in_one_episode(leaves):
    slices = counter(9, 20, wb.SliceSampler(3), **leaves).sample(3000)["n"].view(-1, 3)
    assert_frequencies(slices[:, 0], {0: 1, 1: 1, 6: 1})


def test_slice_errors_name_the_fix():
    with pytest.raises(ValueError, match=r"under \('next', 'done'\), but the keys are 'n'"):
        counter(9, 20, wb.SliceSampler(3))
    with pytest.raises(ValueError, match="under 'dnoe', but the keys are 'episode', 'n'"):
        counter(9, 20, wb.SliceSampler(3, end_key="dnoe"), episode=torch.zeros(9).long())
    with pytest.raises(ValueError, match=r"reshape\(-1\)"):
        counter(9, 20, wb.SliceSampler(3), episode=torch.zeros(9, 4).long())
    with pytest.raises(ValueError, match="multiple of slice_len"):
        filled(9, sampler=wb.SliceSampler(3)).sample(4)
    with pytest.raises(ValueError, match="6 steps in a row"):
        filled(9, sampler=wb.SliceSampler(6)).sample(6)
    with pytest.raises(ValueError, match="more than the capacity"):
        filled(0, sampler=wb.SliceSampler(11))


def test_groups_are_drawn_whole_and_evenly_even_if_written_interleaved():
    buffer = counter(12, 12, wb.GroupSampler(), 4, group=torch.arange(12) % 4)
    batches = [buffer.sample()["n"].tolist() for _ in range(400)]
    assert all(batch == [batch[0], batch[0] + 4, batch[0] + 8] for batch in batches)
    assert_frequencies([batch[0] for batch in batches], dict.fromkeys(range(4), 1))


def test_a_group_is_as_old_as_its_oldest_episode():
    buffer = filled(21, 30, sampler=wb.GroupSampler(max_age=1), batch_size=None)
    assert sorted(numbers(buffer.sample())) == list(range(9, 21))  # 6, 7, 8 has versions 0, 1, 1
    buffer.sampler.policy_version = 3
    assert sorted(numbers(buffer.sample())) == list(range(15, 21))
    buffer.sampler.policy_version = 4
    assert list(buffer) == []
    with pytest.raises(ValueError, match=r"max_age=1 of policy version 4 \(the newest is from 2"):
        buffer.sample()


def test_a_pass_skips_groups_that_are_overwritten_during_it():
    buffer = filled(12, 12, sampler=wb.GroupSampler(), batch_size=3)
    batches = iter(buffer)
    first = numbers(next(batches))
    buffer.extend(items(12, 16))
    assert sorted(map(numbers, batches)) == [g for g in ([6, 7, 8], [9, 10, 11]) if g != first]


def test_group_errors_name_the_fix():
    with pytest.raises(ValueError, match="3 episodes, more than the batch size of 2"):
        filled(6, sampler=wb.GroupSampler()).sample(2)
    with pytest.raises(ValueError, match="'policy_version'"):
        counter(2, 2, wb.GroupSampler(max_age=0), group=torch.zeros(2).long())
    with pytest.raises(ValueError, match=r"float32\. Convert"):
        counter(2, 2, wb.GroupSampler(), group=torch.zeros(2))
