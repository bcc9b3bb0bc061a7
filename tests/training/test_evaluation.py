import itertools
import math

import pytest
import torch
from scipy.stats import binomtest

import workbench as wb
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import HELD_OUT, ROWS, correct, letters, make_env
from workbench.chat.interfaces import Sampling
from workbench.chat.policy import sampling_with
from workbench.training import statistics


def evaluation(*rows):
    prompts = [{"text": str(i)} for i in range(len(rows))]
    return wb.Evaluation(prompts, [], torch.tensor(rows, dtype=torch.float32), 0.0)


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 10), (10, 10), (240, 256)])
def test_the_interval_is_wilsons(right, count):
    result = evaluation(*[[i < right] for i in range(count)])
    wanted = binomtest(right, count).proportion_ci(method="wilson")
    assert (result.accuracy, result.low, result.high) == pytest.approx((right / count, *wanted))


def test_pass_at_k_is_the_share_of_all_subsets_with_a_right_sample():
    rows = [[1, 0, 0, 0, 1], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0]]
    for k in range(1, 6):
        subsets = [any(subset) for row in rows for subset in itertools.combinations(row, k)]
        assert evaluation(*rows).pass_at(k).value == pytest.approx(sum(subsets) / len(subsets))
    with pytest.raises(ValueError, match="more samples"):
        evaluation(*rows).pass_at(6)


def test_what_was_not_scored_does_not_count_as_wrong():
    assert evaluation([1, math.nan], [math.nan, math.nan], [0, 1]).accuracy == 0.75


def test_a_paired_comparison_sees_what_two_intervals_cannot():
    old = evaluation(*[[i < 50] for i in range(100)])
    new = evaluation(*[[1 <= i < 60] for i in range(100)])
    change = new.compare(old)
    assert new.low < old.high and change.low > 0
    assert (change.value, change.better, change.worse) == (pytest.approx(0.09), 10, 1)
    assert change.p_value == pytest.approx(binomtest(1, 11).pvalue)
    assert old.compare(old).low < 0 < old.compare(old).high
    with pytest.raises(ValueError, match="same prompts"):
        new.compare(evaluation([1]))


def test_the_paired_interval_covers_the_truth():
    draws = torch.rand(2000, 60, generator=torch.Generator().manual_seed(0))
    gains = (draws < 0.2).float() - (draws > 0.95).float()
    covered = [low <= 0.15 <= high for low, high in map(statistics.paired_interval, gains)]
    assert 0.93 < sum(covered) / len(covered) < 0.98


def test_evaluate_judges_by_the_term_named_correct_and_leaves_all_as_it_was():
    policy = tiny_policy(max_new_tokens=4)
    env = make_env(lambda: 5.0).append_transform(wb.Reward(correct, weight=0))
    state = policy.generator.get_state()
    result = wb.evaluate(policy, env, HELD_OUT, samples=6)
    assert result.correct.tolist() == [[correct(reply) for reply in row] for row in result.replies]
    assert 0 < result.accuracy < 1 and result.reward == 5
    assert policy.temperature == 1 and torch.equal(policy.generator.get_state(), state)


class Plain:
    def __init__(self, policy):
        self.sample = policy.sample


class TwoArguments(wb.TransformersWrapper):
    def sample(self, prompts, max_new_tokens):
        self.seen = self.temperature
        return super().sample(prompts, max_new_tokens)


class OwnCall(wb.TransformersWrapper):
    def __call__(self, td):
        self.seen = self.temperature
        return super().__call__(td)


def replies(policy, **options):
    env = make_env(correct)
    return wb.evaluate(policy, env, HELD_OUT, samples=3, temperature=0.7, **options).replies


def test_a_plain_generator_is_evaluated_like_a_policy():
    policy = tiny_policy(max_new_tokens=4)
    assert replies(Plain(policy), like=policy) == replies(policy) != replies(policy, seed=1)
    with pytest.raises(TypeError, match="like=policy"):
        replies(Plain(policy))


@pytest.mark.parametrize("kind", [TwoArguments, OwnCall])
def test_a_subclass_that_reads_its_own_settings_gets_those_of_the_evaluation(kind):
    policy = kind(tiny_model(), tiny_tokenizer(), max_new_tokens=4)
    assert replies(policy) == replies(tiny_policy(max_new_tokens=4))
    assert (policy.seen, policy.temperature, policy.generator) == (0.7, 1, None)


def test_sampling_with_other_settings_leaves_the_policy_alone_and_follows_its_version():
    policy, twin = tiny_policy(), tiny_policy(temperature=0.5)
    sampling = Sampling(0.5, torch.Generator().set_state(twin.generator.get_state()))
    with sampling_with(policy, sampling) as sampler:
        policy.version = 3
        batch = wb.episodes(make_env().rollout(policy=sampler))
        assert policy.temperature == 1
    assert list(batch["response"]) == list(wb.episodes(make_env().rollout(policy=twin))["response"])
    assert batch["policy_version"].unique().tolist() == [3]


def test_evaluate_warns_of_what_would_flatter():
    policy = tiny_policy(max_new_tokens=4)
    with pytest.warns(UserWarning, match="1 of 2 evaluation prompts also occur in training"):
        wb.evaluate(policy, make_env(correct), [ROWS[3]["prompt"].upper() + " ", "new"])
    with pytest.warns(UserWarning, match="not just 0 or 1"):
        wb.evaluate(policy, make_env(letters), HELD_OUT, samples=4)


def test_the_demos_held_out_questions_never_occur_in_training():
    task = wb.largest_number()

    def numbers(rows):
        return {frozenset(row["messages"][-1]["content"][22:-1].split(", ")) for row in rows}

    assert len(numbers(task.held_out)) == 256 and not numbers(task.held_out) & numbers(task.train)
    assert {max(four) for four in numbers(task.held_out[:1])} == {task.held_out[0]["answer"]}
