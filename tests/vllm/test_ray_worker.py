"""A real engine inside a Ray actor."""

import pytest

import workbench as wb
from tests.training.setups import make_env
from tests.vllm.setups import small_policy


def test_a_worker_samples_with_vllm_and_follows_the_weights(model_folder):
    import ray

    def make_sampler():
        options = {"kv_cache_memory_bytes": 32 << 20}
        return wb.vLLMWrapper.from_pretrained(model_folder, engine_options=options)

    wb.start_ray("local", num_cpus=1, object_store_memory=100 << 20)
    try:
        workers = wb.RolloutWorkers(make_env, make_sampler)
        policy = small_policy(seed=1, max_new_tokens=4, temperature=0.8)
        trainer = wb.AsyncGRPOTrainer(policy, workers, lr=1e-2, warmup=0)
        run = trainer.train(3, progress=False)
        fresh = workers.collect(policy)
    finally:
        ray.shutdown()

    assert [row["staleness"] for row in run.metrics] == [0, 1, 1]
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in run.metrics)
    wb.score(fresh, policy, "trainer")
    for sampled, scored in zip(fresh["log_probs", "full"], fresh["trainer", "full"], strict=True):
        assert sampled.tolist() == pytest.approx(scored.tolist(), abs=1e-3)
