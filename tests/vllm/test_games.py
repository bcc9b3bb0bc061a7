"""A real engine plays a game of several turns."""

import workbench as wb
from tests.envs.chat.games import Dice, assert_played_alone
from tests.vllm.setups import reset, small_policy


def test_a_trainer_learns_from_games_that_the_engine_plays(engine):
    policy = small_policy(seed=1, max_new_tokens=6)
    options = dict(sampler=reset(engine, policy), credit="tree", lr=1e-2, warmup=0)
    run = wb.GRPOTrainer(policy, wb.GameEnv(Dice, 3, 2), **options).train(2, progress=False)

    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in run.metrics)
    assert engine.version == 2 and run.rollout(2)["turns"].max() == 3
    assert_played_alone(run.rollout(2))
