"""Other libraries' games. Those that are played here download nothing."""

import json
import random
import re
import socket
from functools import partial

import pytest

import workbench as wb
from tests.chat.helpers import Scripted, stock_format
from tests.envs.chat.games import said
from workbench._base import random_state
from workbench.envs.chat.game import GameEnv


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """The libraries are imported under this too, as some of their games fetch word lists."""
    tried = []

    def refuse(*args, **_):
        tried.append(args)
        raise OSError("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not tried


def searching(highest, pattern):
    """Binary search from the hints, which works only if each reaches the model exactly once."""

    def script(prompt):
        low, high = 1, highest
        for hint in re.findall(r"target number is (higher|lower)", prompt):
            guess = (low + high) // 2
            low, high = (guess + 1, high) if hint == "higher" else (low, guess - 1)
        return pattern % ((low + high) // 2)

    return Scripted(script)


def play(make_game, policy, **options):
    before = random_state.global_states()
    env = GameEnv(make_game, **options).with_prompts(range(4), group_size=2)
    batch = wb.episodes(env.rollout(policy=policy))
    assert random_state.global_states() == before
    return batch


@pytest.mark.parametrize("version", ["", "-raw", "-train"])
def test_a_textarena_game_needs_no_adapter(version):
    import textarena

    make = partial(textarena.make, f"GuessTheNumber-v0{version}")
    batch = play(make, searching(20, "[%d]"))
    for row, (own, guesses) in enumerate(
        zip(wb.turn_rewards(batch), batch["response"], strict=True)
    ):
        (alone := make()).reset(num_players=1, seed=row // 2)
        assert guesses == f"[{alone.game_number}]"
        assert own.tolist() == [0] * (len(own) - 1) + [1]
    cut = play(make, Scripted(["no idea"]), max_turns=1)
    assert cut["truncated"].all() and not cut["reward"].any()


def test_a_textarena_game_for_two_is_refused_by_name():
    import textarena

    with pytest.raises(RuntimeError, match=r"make\('TicTacToe-v0'\) .* players has to be 2"):
        play(partial(textarena.make, "TicTacToe-v0"), Scripted(["[1]"]))


def test_a_gem_game_needs_no_adapter():
    import gem

    make = partial(gem.make, "game:GuessTheNumber-v0-easy")
    batch = play(make, searching(10, "\\boxed{%d}"))
    for row, (shown, replies) in enumerate(zip(said(batch), said(batch, "assistant"), strict=True)):
        random.seed(row // 2)  # This game ignores its seed, and draws from the global generator.
        first = (alone := make()).reset(seed=row // 2)
        steps = [alone.step(reply) for reply in replies]
        assert shown == [f"{step[0]}\nEnter your next guess." for step in [first, *steps[:-1]]]
        assert wb.turn_rewards(batch)[row].tolist() == pytest.approx([step[1] for step in steps])
        assert steps[-1][1] == 1


def test_the_model_sees_the_board_that_a_gem_game_keeps_in_its_info():
    import gem

    make = partial(gem.make, "game:Minesweeper-v0-easy")
    shown = said(play(make, Scripted(["\\boxed{flag 0 0}"]), max_turns=2))
    random.seed(0)
    boards = [(alone := make()).reset(seed=0)[1], alone.step("\\boxed{flag 0 0}")[4]]
    assert boards[0] != boards[1]
    for text, board in zip(shown[0], boards, strict=True):
        assert text.endswith(board["suffix"])


class Counter:
    """As TRL's ``environment_factory`` wants it."""

    def reset(self, answer, **row):
        self.value, self.goal = 1, int(answer)
        return f" Reach {answer}."

    def add(self, amount: int) -> int:
        """Add to the counter.

        Args:
            amount: How much.
        """
        self.value += amount
        return self.value

    async def double(self) -> int:
        """Double the counter."""
        self.value *= 2
        return self.value

    def fail(self):
        """Raise an error."""
        raise ValueError("no")

    def get_reward(self):
        return self._near()

    def _near(self):
        return float(self.value == self.goal)


@pytest.mark.parametrize("max_turns", [1, 8])
def test_a_class_for_trl_gives_its_methods_as_tools_and_its_reward_at_the_end(max_turns):
    calls = [("add", {"amount": 2}), ("double", {}), ("fail", {})]
    texts = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    reply = "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)
    policy = Scripted(lambda prompt: "Done." if reply in prompt else reply, stock_format("qwen2_5"))
    rows = [{"prompt": "Count.", "answer": answer} for answer in "67"]
    env = GameEnv(Counter, max_turns=max_turns).with_prompts(rows, group_size=2)
    batch = wb.episodes(env.rollout(policy=policy))

    assert said(batch) == [["Count. Reach 6."]] * 2 + [["Count. Reach 7."]] * 2
    offered = batch["history"].full[0].tools
    assert [schema["function"]["name"] for schema in offered] == ["add", "double", "fail"]
    assert said(batch, "tool") == [["3", "6", "Error: ValueError: no"] * (max_turns > 1)] * 4
    assert batch["reward"].tolist() == [1, 1, 0, 0]
    assert batch["truncated"].tolist() == [max_turns == 1] * 4
