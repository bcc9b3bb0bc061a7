"""Weights reach the real engine whole, or the push raises."""

import copy

import peft
import pytest
import torch

import workbench as wb
from tests.tiny import tiny_tokenizer
from tests.training.setups import HELD_OUT, correct, make_env, make_trainer
from tests.vllm.setups import LONG, reset, sampling_gap, small_model, small_policy
from workbench.distributed import sync


@pytest.fixture(scope="module")
def source():
    return small_policy()


@pytest.fixture(params=["engine", "served"])
def sampler(request, source, tmp_path, monkeypatch):
    wrapper = request.getfixturevalue(request.param)
    monkeypatch.setattr(wrapper, "sync_folder", tmp_path)
    monkeypatch.setattr(wrapper, "bucket_bytes", 20_000)  # Parts q, k and v, which vLLM fuses.
    yield reset(wrapper, source)
    assert not list(tmp_path.iterdir())


def test_the_cache_is_stale_without_its_reset(sampler, source, monkeypatch):
    """So the other tests would notice a reset that was left out."""
    assert sampling_gap(sampler, source.model) < 1e-3
    monkeypatch.setattr(sampler._engine, "reset_cache", lambda: True)
    sampler.sync(other := small_policy(seed=3))
    assert sampling_gap(sampler, other.model, [LONG]) > 0.01


def test_a_failed_reset_raises_and_stops_sampling_until_the_next_sync(sampler, source):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="prefix cache"):
        patch.setattr(sampler._engine, "reset_cache", lambda: False)
        sampler.sync(small_policy(seed=3))
    with pytest.raises(RuntimeError, match="last sync failed"):
        sampler.sample([LONG], [1])
    sampler.sync(source)
    assert sampling_gap(sampler, source.model) < 1e-3


def test_lora_arrives_merged(sampler):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    policy = wb.TransformersWrapper(peft.get_peft_model(small_model(), config), tiny_tokenizer())
    assert sampler.sync(policy) < 1e-3
    assert sampling_gap(sampler, policy.model) < 1e-3 < sampling_gap(sampler, small_model())


def test_a_tied_weight_is_new_in_the_embedding_and_in_the_head(sampler):
    policy = small_policy()
    assert policy.model.lm_head.weight is policy.model.model.embed_tokens.weight
    policy.model.lm_head.weight.data.copy_(small_model(seed=4).lm_head.weight)
    sampler.sync(policy)
    assert sampling_gap(sampler, policy.model) < 1e-3


def test_a_partial_push_raises_and_changes_nothing(sampler, source):
    other = small_policy(seed=3)
    sampler.load_weights([pair for pair in sync.weights(other.model) if "1.mlp.up" not in pair[0]])
    with pytest.raises(ValueError, match=r"partial: model.layers.1.mlp.up_proj.weight"):
        sampler.finish_sync(sync.probe(other), 9)
    assert sampler.version == 0 and sampling_gap(sampler, source.model) < 1e-3


def test_a_push_that_broke_off_leaves_nothing_in_the_next(sampler):
    sampler.load_weights(list(sync.weights(small_model(seed=3)))[:5])
    sampler.sync(other := small_policy(seed=4))
    assert sampling_gap(sampler, other.model) < 1e-3


def test_another_architecture_is_refused(sampler, source):
    wider = wb.TransformersWrapper(small_model(intermediate_size=64), tiny_tokenizer())
    with pytest.raises(ValueError, match=r"gate_proj.weight of shape \[64, 64\].*\[48, 64\]"):
        sampler.sync(wider)
    assert sampling_gap(sampler, source.model) < 1e-3


def test_the_probe_finds_a_difference_that_the_weights_do_not_show(sampler):
    rope = dict(rope_type="default", rope_theta=100.0)
    other = wb.TransformersWrapper(small_model(rope_parameters=rope), tiny_tokenizer())
    other.version = 3
    with pytest.raises(RuntimeError, match="does not score as the trainer does"):
        sampler.sync(other)
    assert sampler.version == 0


def test_a_trainer_learns_from_the_engines_samples(sampler):
    sampler.max_new_tokens = 4
    env = make_env(prompts_per_batch=2, group_size=8)
    env = env.append_transform(wb.Reward(correct, weight=0, name="correct"))
    options = dict(sampler=sampler, eval_prompts=copy.deepcopy(HELD_OUT), warmup=0)
    run = make_trainer(policy=small_policy(), env=env, **options).train(12, progress=False)
    rewards = torch.tensor([row["reward"] for row in run.metrics])
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.3
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-3
    assert sampler.version == 12 and run.summary["after"]["accuracy"] == 1
