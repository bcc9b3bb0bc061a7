"""Each estimator's expected gradient, summed over every possible batch, against the exact one."""

from functools import cache

import pytest

import workbench as wb
from tests.benchmarks.credit import CREDITS, SAMPLERS, Table, error, every_batch, exact, expected
from workbench.runs.metrics import of_episodes

# name: (digits in a reply, turns, the size of each secret's group)
GAMES = {"two turns": (1, 2, {1: 3}), "pooled": (1, 2, {1: 3, 2: 1}), "two digits": (2, 1, {2: 3})}
CASES = [
    ("two turns", "independent", ["turn", "episode, leave one out"], ["episode, z-score"]),
    ("two turns", "turns", ["turn"], ["episode, leave one out", "turn, gamma 0.5"]),
    ("two digits", "tokens", ["turn", "tree"], ["episode, leave one out"]),
    ("pooled", "independent", ["tree"], []),
    ("pooled", "turns", ["tree"], []),
]


@cache
def enumerated(game, sampler):
    digits, turns, sizes = GAMES[game]
    policy = Table(digits)
    secrets = [secret for secret, size in sizes.items() for _ in range(size)]
    batches = list(every_batch(policy, sizes, turns, SAMPLERS[sampler]))
    return policy, batches, *exact(policy, secrets, turns)


@pytest.mark.parametrize(("game", "sampler", "unbiased", "biased"), CASES)
def test_the_expected_gradient_and_reward_are_the_exact_ones(game, sampler, unbiased, biased):
    policy, batches, mean, true = enumerated(game, sampler)
    assert sum(p * of_episodes(batch)["reward"] for p, batch in batches) == pytest.approx(mean)
    for name in unbiased:
        assert error(expected(policy, batches, CREDITS[name]), true) < 1e-5, name
    for name in biased:
        assert error(expected(policy, batches, CREDITS[name]), true) > 0.05, name


@pytest.mark.parametrize("case", [("two turns", "turns"), ("two digits", "tokens")])
def test_a_baseline_that_ignores_the_branches_is_biased(case):
    policy, batches, _, true = enumerated(*case)
    gradient = expected(policy, batches, lambda batch: wb.credit.by_tree(batch.exclude("branch")))
    assert error(gradient, true) > 0.05


def test_the_enumeration_has_forks_inside_a_reply():
    batches = enumerated("two digits", "tokens")[1]
    assert any(row[-1] != row[-2] for _, batch in batches for row in batch["branch", "full"])
