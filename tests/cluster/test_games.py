"""Games in a rollout worker, on a real Ray."""

from functools import partial
from pathlib import Path

import pytest
import ray

import workbench as wb
from tests.envs.chat.games import AsyncDice, assert_played_alone
from tests.tiny import tiny_policy


class Fragile(AsyncDice):
    def __init__(self, fault):
        self.fault = fault

    async def step(self, reply):
        if self.fault.exists():
            raise OSError("the board fell over")
        return await super().step(reply)


def seeds(batch):
    return [row["seed"] for row in batch["row"]]


def test_a_worker_plays_the_seeds_of_one_env_and_names_a_game_that_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    make_env = partial(wb.GameEnv, partial(Fragile, tmp_path / "fault"), 3, 2, seed=4)
    wb.start_ray("local", num_cpus=1, num_gpus=0, object_store_memory=100 << 20)
    try:
        with wb.RolloutWorkers(make_env, tiny_policy) as workers:
            options = dict(credit="turn", lr=1e-2, warmup=0)
            run = wb.AsyncGRPOTrainer(tiny_policy(), workers, **options).train(3, progress=False)
            workers.ahead()
            (tmp_path / "fault").touch()
            with pytest.raises(
                Exception, match=r"Fragile with seed \d+, at turn 1, raised OSError"
            ):
                workers.collect(tiny_policy())
    finally:
        ray.shutdown()

    assert [row["staleness"] for row in run.metrics] == [0, 1, 1]
    assert all(row["grad_norm"] > 0 for row in run.metrics)
    env, policy = make_env(), tiny_policy(max_new_tokens=1)
    (tmp_path / "fault").unlink()
    for step in (1, 2, 3):
        assert seeds(run.rollout(step)) == seeds(wb.episodes(env.rollout(policy=policy)))
        assert_played_alone(run.rollout(step))
