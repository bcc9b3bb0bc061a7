import asyncio
import sqlite3
import threading
from itertools import count

import numpy as np
import pytest
import torch

import workbench as wb
from tests.chat.helpers import Scripted
from tests.envs.chat.games import AsyncDice, Dice, rolls, said, watched
from tests.tasks.scripted import Scripted as InTurn
from tests.tiny import tiny_policy
from tests.training.setups import untimed, weights
from workbench._base import random_state
from workbench.envs.chat.game import HELD_OUT, GameEnv
from workbench.tasks.guess import GuessNumber

BOTH = pytest.mark.parametrize("kind", [Dice, AsyncDice])


def rewards(batch):
    return [own.tolist() for own in wb.turn_rewards(batch)]


@BOTH
def test_each_episode_has_its_own_game_and_a_reward_for_each_turn(kind):
    env, games = watched(kind)
    rollout = env.rollout(policy=InTurn("a", "!bb", "ccc", "", "ab", "!", "abcd", "1", "xy"))

    heard = [["a", "ab", "1"], ["!bb"], ["ccc", "!"], ["", "abcd", "xy"]]
    assert [game.heard for game in games] == said(rollout, "assistant") == heard
    assert rewards(rollout) == [[0.25, 0.5, 0], [0.5], [0.75, 0], [0, 1, 0.5]]
    assert wb.episodes(rollout)["truncated"].tolist() == [True, False, False, True]
    assert [game.closed for game in games] == [1] * 4
    assert [game.seed - games[0].seed for game in games] == [0, 0, 1, 1]
    assert games[0].seed >= HELD_OUT


@BOTH
@pytest.mark.parametrize("timeout", [60, None])
def test_the_global_generators_couple_no_episodes_and_are_left_alone(kind, timeout):
    env, games = watched(kind, timeout=timeout)
    before = random_state.global_states()
    rollout = env.rollout(policy=InTurn("a"))
    assert said(rollout) == [rolls(game.seed, 3) for game in games]
    assert random_state.global_states() == before


def test_async_games_wait_together():
    everyone = asyncio.Barrier(4)

    class Meeting(AsyncDice):
        async def step(self, reply):
            await everyone.wait()
            return await super().step(reply)

    assert rewards(watched(Meeting)[0].rollout(policy=InTurn("ab"))) == [[0.5] * 3] * 4


def test_a_sync_game_stays_in_one_thread_and_may_run_its_own_event_loop():
    class Stored(Dice):
        def reset(self, seed):
            self.store = sqlite3.connect(":memory:")
            return super().reset(seed)

        def step(self, reply):
            self.store.close()
            return "", asyncio.run(asyncio.sleep(0, 2)), True, False, {}

    assert rewards(watched(Stored)[0].rollout(policy=InTurn("a"))) == [[2]] * 4


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_total_tokens": 80}])
def test_a_limit_truncates_but_the_last_reply_is_still_scored(limit):
    env, games = watched(**limit)
    batch = wb.episodes(env.rollout(policy=InTurn("ab")))
    assert rewards(batch) == [[0.5, 0.5]] * 4 and batch["truncated"].all()
    assert [game.closed for game in games] == [1] * 4


def test_transforms_add_rewards_and_end_episodes():
    env, games = watched(system="Be brief.")
    env = env.append_transform(wb.StepCounter(2))
    env = env.append_transform(wb.Reward(lambda prompt, seed: 10 * (prompt == rolls(seed, 1)[0])))
    rollout = env.rollout(policy=InTurn("a"))
    assert rewards(rollout) == [[0.25, 10.25]] * 4
    assert said(rollout, "system") == [["Be brief."]] * 4
    assert [game.closed for game in games] == [1] * 4


@BOTH
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_games_are_closed_when_the_policy_fails(kind, error):
    def script(prompt):
        if prompt.count("assistant") == 2:
            raise error
        return "a"

    env, games = watched(kind)
    with pytest.raises(error):
        env.append_transform(wb.StepCounter()).rollout(policy=Scripted(script))
    assert [game.closed for game in games] == [1] * 4


def failing(kind, fault):
    """A game that calls ``fault`` in the second turn of seed 6."""

    class Faulty(kind):
        def roll(self):
            return fault() if (self.seed, len(self.heard)) == (6, 2) else super().roll()

    return Faulty


@BOTH
@pytest.mark.parametrize("error", [KeyError, SystemExit, KeyboardInterrupt])
def test_a_game_that_raises_is_named_and_all_are_closed(kind, error):
    def fault():
        raise error("x")

    env, games = watched(failing(kind, fault), prompts=[5, 6])
    named = RuntimeError, f"game Faulty with seed 6, at turn 2, raised {error.__name__}"
    expected, words = (error, "x") if error is KeyboardInterrupt else named
    with pytest.raises(expected, match=words):
        env.rollout(policy=InTurn("a"))
    assert [game.closed for game in games] == [1] * 4
    assert len(env.rollout(policy=InTurn("!"))) == 4


class Sleeper(AsyncDice):
    async def step(self, reply):
        await asyncio.sleep(3600 * ((self.seed, len(self.heard)) == (6, 1)))
        return await super().step(reply)


@pytest.mark.parametrize("sync", [True, False])
def test_a_game_that_hangs_is_named_and_later_games_run(sync):
    released = threading.Event()
    kind = failing(Dice, released.wait) if sync else Sleeper
    env, games = watched(kind, prompts=[5, 6], timeout=1.5)
    with pytest.raises(TimeoutError, match=r"seed 6, at turn 2, gave no answer in 1\.5 seconds"):
        env.rollout(policy=InTurn("a"))
    assert [game.closed for game in games] == [1] * 4
    assert len(env.rollout(policy=InTurn("!"))) == 4


def test_an_async_game_that_blocks_the_event_loop_is_named_and_later_games_run():
    released = threading.Event()
    env, games = watched(failing(AsyncDice, released.wait), timeout=1.5)
    env = env.with_prompts([5, 6, 7])
    with pytest.raises(TimeoutError, match="seed 6, at turn 2, gave no answer"):
        env.rollout(policy=InTurn("a"))
    assert [game.closed for game in games] == [1] * 3
    assert len(env.rollout(policy=InTurn("!"))) == 3


def test_an_async_game_gets_the_errors_of_what_it_awaits():
    class Reading(AsyncDice):
        async def step(self, reply):
            try:
                return "", await asyncio.to_thread(lambda: 6 / int(reply)), True, False, {}
            except ValueError:
                return "", -1, True, False, {}

    env, _ = watched(Reading, prompts=[5], prompts_per_batch=1)
    assert rewards(env.rollout(policy=InTurn("2", "two"))) == [[3], [-1]]
    with pytest.raises(RuntimeError, match="seed 5, at turn 1, raised ZeroDivisionError"):
        env.rollout(policy=InTurn("0"))


def test_a_game_that_cannot_be_closed_loses_no_episode(caplog):
    class Stuck(Dice):
        def close(self):
            raise OSError("busy")

    assert rewards(watched(Stuck)[0].rollout(policy=InTurn("!a"))) == [[0.25]] * 4
    assert caplog.text.count("at turn 1, raised OSError: busy") == 4


@pytest.mark.parametrize(
    ("method", "result", "words"),
    [
        ("reset", "ab", r"at its reset, returned 'ab'. It must return \(observation, info\)"),
        ("reset", (3, {}), "at its reset, returned"),
        ("reset", ("x" * 2000, {}), "at its reset, gave an observation .* no room"),
        ("step", ("a", 1, True, {}), "at turn 1, returned .* terminated, truncated"),
        ("step", (None, 1, False, False, {}), "at turn 1, returned"),
        ("step", ([], 1, False, False, {}), "at turn 1, returned"),
        ("step", ([{"role": "assistant", "content": "a"}], 1, False, False, {}), "user messages"),
        ("step", ("a", "1", True, False, {}), "at turn 1, gave the reward '1'"),
        ("step", ("a", float("inf"), True, False, {}), "gave the reward inf"),
    ],
)
def test_what_a_game_must_not_return(method, result, words):
    env, _ = watched(type("Odd", (Dice,), {method: lambda *_, **__: result}))
    with pytest.raises(ValueError, match=words):
        env.rollout(policy=tiny_policy(max_new_tokens=1))


def test_bad_arguments_are_refused():
    game = Dice()
    with pytest.raises(TypeError, match="the game's class"):
        GameEnv(game)
    with pytest.raises(RuntimeError, match="a new game each time"):
        GameEnv(lambda: game).rollout(policy=InTurn("a"))
    with pytest.raises(RuntimeError, match=r"Stepless .* needs step\(reply\)"):
        GameEnv(type("Stepless", (), {"reset": Dice.reset})).rollout(policy=InTurn("a"))
    for options in ({"timeout": 0}, {"prompts": []}, {"prompts": [-1]}, {"max_turns": 0}):
        with pytest.raises(ValueError, match=r"timeout|no games|seed|max_turns"):
            GameEnv(Dice, **options)


@BOTH
def test_a_duplicated_row_gets_a_game_of_its_own_by_replay(kind):
    env, games = watched(kind, prompts_per_batch=1)
    policy = InTurn("a", "bb", "c", "dd", "eee", "!", "!", "!")
    env.bind(policy)
    second = env.advance(env.step(policy(env.reset())))
    rollout = env.rollout(policy=policy, start=second[torch.tensor([1, 0, 1])])

    heard = [["bb", "c", "!"], ["a", "dd", "!"], ["bb", "eee", "!"]]
    assert said(rollout, "assistant") == heard
    assert sorted(game.heard for game in games) == sorted(heard)
    assert said(rollout) == [rolls(games[0].seed, 3)] * 3
    assert [game.closed for game in games] == [1] * 3


def test_a_game_that_its_seed_does_not_decide_can_be_played_but_not_forked():
    numbers = count()
    env, _ = watched(type("Wild", (Dice,), {"roll": lambda _: str(next(numbers))}), 2, 1)
    policy = InTurn("a")
    assert said(env.rollout(policy=policy)) == [["0", "2", "4"], ["1", "3", "5"]]
    with pytest.raises(ValueError, match="went another way"):
        env.rollout(policy=policy, start=env.reset()[torch.tensor([0, 0])])


def test_a_partial_reset_begins_games_only_for_its_rows():
    env, games = watched(group_size=1, prompts_per_batch=3)
    policy = InTurn("a", "!", "b")
    env.bind(policy)
    env.step(policy(env.advance(env.step(policy(env.reset())))))
    assert [game.heard for game in games] == [["a", "a"], ["!"], ["b", "b"], ["!"]]
    env.close()
    assert [game.closed for game in games] == [1] * 4


def test_a_data_row_reaches_the_game_with_a_new_seed_each_time():
    class Asked(Dice):
        def reset(self, seed, options):
            super().reset(seed)
            return f"{options['prompt'][-1]['content']} {options.pop('answer')}", {}

    env, games = watched(Asked, 2, 1, prompts=wb.load_prompts([{"prompt": "Say", "answer": "7"}]))
    assert [said(env.rollout(policy=InTurn("!"))) for _ in range(2)] == [[["Say 7"]] * 2] * 2
    assert len({game.seed for game in games}) == 2


def searching(prompt):
    low, high = 1, 7
    for hint in prompt.split("user\n"):
        low = int(hint[12]) + 1 if hint.startswith("Higher") else low
        high = int(hint[11]) - 1 if hint.startswith("Lower") else high
    return str((low + high) // 2)


def test_evaluation_plays_held_out_seeds_and_only_binary_search_wins_every_guessing_game():
    env = GameEnv(GuessNumber)
    state = env.state_dict()
    blind = Scripted(lambda prompt: str(prompt.count("than") + 1))
    assert wb.evaluate(blind, env, range(7)).correct.flatten().tolist() == [1, 1, 1, 0, 0, 0, 0]
    assert wb.evaluate(Scripted(["four"]), env, range(7)).accuracy == 0
    result = wb.evaluate(Scripted(searching), env)
    assert result.accuracy == 1 and result.summary()["prompts"] == 100
    assert result.replies[:8] == [[digit] for digit in "12345671"]
    assert env.state_dict() == state
    with pytest.warns(UserWarning, match="1 of 2 evaluation prompts also occur in training"):
        wb.evaluate(blind, GameEnv(GuessNumber, prompts=[1, 2]), [2, 3])


@pytest.mark.filterwarnings("ignore:The reward is not just 0 or 1")
def test_a_run_that_a_game_stopped_keeps_its_steps_and_resumes_exactly(tmp_path):
    class Fragile(Dice):
        made, limit = count(), None

        def reset(self, seed):
            assert next(self.made) != self.limit
            return super().reset(seed)

    def trainer(out, **options):
        options |= dict(lr=1e-2, entropy=0.4, entropy_steps=4, credit="turn")
        options["eval_prompts"] = np.arange(2)
        env = GameEnv(Fragile, 3, 2, max_turns=2)
        return wb.GRPOTrainer(tiny_policy(max_new_tokens=3), env, out=tmp_path / out, **options)

    whole, bonuses = trainer("whole"), []
    whole.callbacks.append(lambda run: bonuses.append(whole.loss.entropy))
    whole.train(4, progress=False)
    assert bonuses == pytest.approx([0.3, 0.2, 0.1, 0])

    Fragile.made, Fragile.limit = count(), 2 + 2 * 6 + 3
    with pytest.raises(RuntimeError, match="at its reset, raised AssertionError"):
        trainer("broken").train(4, progress=False)
    assert wb.Run.load(tmp_path / "broken").checkpoint_steps == [2]
    resumed = trainer("broken", resume=True)
    assert untimed(resumed.train(4, progress=False)) == untimed(whole.run)
    assert torch.equal(weights(resumed.policy), weights(whole.policy))
