"""``GameEnv``: conversations with games that have state, and give a reward for each turn."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.chat.history import History, Message
from workbench.chat.ragged import column, has, values
from workbench.chat.sources import PromptList, Row
from workbench.chat.transcript import Transcript
from workbench.envs.chat.adapters import adapted
from workbench.envs.chat.env import ChatEnv
from workbench.envs.chat.play import Play, call_each
from workbench.envs.chat.prompts import as_rows
from workbench.envs.records import gather
from workbench.envs.seeding import derive

# The seeds that training draws start here, so that all smaller ones are held out.
HELD_OUT = 1_000_000
_ANY = "any"
# What a game's first observation adds to its row.
_ADDED = ("messages", "tools")


class _Seeds(PromptList):
    """Gives consecutive new seeds to the rows that have none of their own."""

    def next_prompts(self, count: int) -> Sequence[Row]:
        first = HELD_OUT + derive(self.seed, 0) % 2**30 + self.position
        return _seeded(super().next_prompts(count), first)


class GameEnv(ChatEnv):
    """Each episode is played against a game object of its own, which is closed when it ends.

    A game has Gymnasium's ``reset(seed=) -> (observation, info)`` and ``step(reply) ->
    (observation, reward, terminated, truncated, info)``, and may have ``close()``, each sync or
    async. An observation is a string or messages. A GEM game, a TextArena game for one player and
    a class written for TRL's ``environment_factory`` are recognised, and work as they are.

    Training draws seeds of a million and more, so evaluate on smaller ones, such as ``range(100)``.

    Args:
        make_game: Returns a new game. It is usually the game's class.
        group_size: How many episodes get each seed.
        prompts_per_batch: How many seeds one reset takes. They are consecutive.
        max_turns: The most replies in an episode.
        seed: Decides the games' seeds.
        system: The system message for games that give none.
        prompts: Seeds or data rows to cycle through. A row goes to ``reset(options=row)``.
        max_total_tokens: The most tokens in an episode, prompt included.
        timeout: Seconds to wait for each call of a game. With None, games run in the caller's
            thread and may take any time.
    """

    _trusted = True

    def __init__(
        self,
        make_game: Callable[[], Any],
        group_size: int = 8,
        prompts_per_batch: int = 8,
        max_turns: int = 8,
        seed: int = 0,
        system: str | None = None,
        *,
        prompts: Iterable[Any] | None = None,
        max_total_tokens: int | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        if not callable(make_game):
            raise TypeError(
                "Each episode needs a game of its own, so pass the game's class or a function that "
                f"makes one, not {make_game!r:.80}."
            )
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a number of seconds over 0, or None, not {timeout}.")
        limits: dict[str, Any] = {"max_turns": max_turns, "max_total_tokens": max_total_tokens}
        super().__init__(["?"], group_size, prompts_per_batch, system=system, **limits)
        rows = _game_rows([{}] * 100 if prompts is None else prompts)
        self.prompt_source = _Seeds(rows, seed=as_count(seed, "seed", 0))
        self.make_game, self._timeout = make_game, timeout
        self._open: set[Play] = set()
        self._waiting: dict[tuple[int, ...], list[Play]] = {}  # By what `_keys` gives.

    def bind(self, policy: object) -> None:
        # A game's prompts are not known before it is reset, so a made-up one is checked.
        source, self.prompt_source = self.prompt_source, PromptList(as_rows(["?"]))
        try:
            super().bind(policy)
        finally:
            self.prompt_source = source

    def with_prompts(self, rows: Iterable[Any], group_size: int = 1) -> "GameEnv":
        """A like env whose every batch is ``rows``, as seeds or data rows. It is for evaluation."""
        rows = _seeded(_game_rows(rows), 0)
        env = super().with_prompts(["?"] * len(rows), group_size)
        assert isinstance(env, GameEnv)
        env.prompts, env._open, env._waiting = rows, set(), {}
        return env

    def close(self) -> None:
        """Close the games that are under way. A row that goes on gets its game by a replay."""
        self._waiting = {}
        self._close(self._open)

    end_rollout = close

    def __repr__(self) -> str:
        return (
            f"GameEnv({self._name()}, {self.prompts_per_batch} seeds a batch in groups of "
            f"{self.group_size}, max_turns={self.max_turns})"
        )

    def _reset(self, td: TensorDict | None) -> TensorDict:
        fresh = td["_reset"].flatten() if td is not None and has(td, "_reset") else None
        if fresh is None:
            self.close()
        with self._closed_if_it_fails():  # Rows that keep their episodes get no new game.
            out = super()._reset(None if fresh is None else TensorDict(_reset=fresh[fresh]))
            out["row"] = column(self._opened)
            self._shelve(out)
        return out if fresh is None else gather([out], (fresh.cumsum(0) - 1).clamp(min=0))

    def _first_prompts(self, rows: Sequence[Row]) -> list[Transcript]:
        self._plays, self._opened = self._begin(rows)
        prompts: dict[str, Transcript] = {}
        keys = [repr([row.get(key) for key in (*_ADDED, "prefill")]) for row in self._opened]
        for key, play, row in zip(keys, self._plays, self._opened, strict=True):
            try:
                prompts[key] = prompts.get(key) or self._bound().open(row, ())
            except ValueError as error:
                raise ValueError(
                    f"{play} gave an observation that cannot be used. {error}"
                ) from None
        return [prompts[key] for key in keys]

    def _step(self, td: TensorDict) -> TensorDict:
        with self._closed_if_it_fails():
            self._asked = _keys(td) if has(td, "turn") else []
            out = super()._step(td)
            _, rewards, terminated = zip(*self._outcomes, strict=True)
            out["terminated"] = torch.tensor(terminated)[:, None]
            out["truncated"] = out["done"] & ~out["terminated"]
            out["reward"] = torch.tensor(rewards)[:, None]
            ended = out["done"].flatten().nonzero().flatten().tolist()
            plays = [self._plays[i] for i in ended]
            lasts = call_each(plays, lambda play: play.game.last_reward(), self._timeout)
            for i, play, last in zip(ended, plays, lasts, strict=True):
                if last is not None:
                    out["reward"][i] = _reward(play, last)
            self._close(plays)
            self._shelve(out)
        return out

    def _answers(
        self, histories: list[History], rows: list[Row], turns: list[int]
    ) -> list[History | None]:
        self._plays = [
            waiting.pop(0) if (waiting := self._waiting.get(key)) else self._replayed(history, row)
            for key, history, row in zip(self._asked, histories, rows, strict=True)
        ]
        self._outcomes = self._move(self._plays, [history[-1] for history in histories])
        return [said for said, *_ in self._outcomes]

    def _begin(self, rows: Sequence[Row]) -> tuple[list[Play], list[Row]]:
        """A new game for each row, and the rows with their games' first messages."""
        plays, opened = [Play(self._name(), row) for row in rows], []
        self._open.update(plays)

        def reset(play: Play) -> Any:
            game = self.make_game()
            if any(other.game and other.game.game is game for other in self._open):
                raise ValueError("make_game must make a new game each time, and not reuse one.")
            play.game = adapted(game)
            return play.game.reset(deepcopy(play.row))

        for play, first in zip(plays, call_each(plays, reset, self._timeout), strict=True):
            try:
                observation, _ = first if isinstance(first, tuple) else ()
                opened += as_rows([{**play.row, "messages": History(observation)}])
            except ValueError:
                raise ValueError(
                    f"{play} returned {first!r:.200}. It must return (observation, info), with a "
                    "string or messages for the model to answer."
                ) from None
        return plays, opened

    def _move(
        self, plays: list[Play], replies: list[Message]
    ) -> list[tuple[History | None, float, bool]]:
        """For each game, what it says (None if it is over), its reward, and if it terminated."""
        reply, outcomes = dict(zip(plays, replies, strict=True)), []
        for play in plays:
            play.turn += 1
        results = call_each(plays, lambda play: play.game.step(reply[play]), self._timeout)
        for play, result in zip(plays, results, strict=True):
            try:
                observation, reward, terminated, truncated, _ = result
                said = None if terminated or truncated else History(observation)
                if said is not None and (not said or any(m.role == "assistant" for m in said)):
                    raise ValueError
            except (TypeError, ValueError):
                raise ValueError(
                    f"{play} returned {result!r:.200}. It must return (observation, reward, "
                    "terminated, truncated, info), with a string or user messages to go on."
                ) from None
            outcomes.append((said, _reward(play, reward), bool(terminated)))
        return outcomes

    def _replayed(self, history: History, row: Row) -> Play:
        """A new game, brought to where the row was before its last reply, as for a forked row."""
        (play,), (first,) = self._begin([{k: v for k, v in row.items() if k not in _ADDED}])
        seen = self._bound().open(first, ()).history or History()
        while len(seen) < len(history) - 1 and seen == history[: len(seen)]:
            reply = history[len(seen)]
            seen = seen + reply + (self._move([play], [reply])[0][0] or "The game is over.")
        if seen != history[:-1]:
            raise ValueError(
                f"{play} went another way when the same replies were played again. To be forked "
                "or continued, a game must draw all its randomness from its seed."
            )
        return play

    def _shelve(self, out: TensorDict) -> None:
        self._waiting = {key: plays for key, plays in self._waiting.items() if plays}
        for key, play in zip(_keys(out), self._plays, strict=True):
            if play in self._open:
                self._waiting.setdefault(key, []).append(play)

    def _close(self, plays: Iterable[Play]) -> None:
        for play in list(plays):
            self._open.discard(play)
            try:
                call_each([play], lambda play: play.game and play.game.close(), self._timeout)
            except (RuntimeError, TimeoutError) as error:  # Its episode is whole, and is kept.
                logging.getLogger("workbench").warning(f"A game could not be closed. {error}")

    @contextmanager
    def _closed_if_it_fails(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _name(self) -> str:
        maker = getattr(self.make_game, "func", self.make_game)
        name = getattr(maker, "__name__", type(maker).__name__)
        # In partial(textarena.make, "Wordle-v0"), it is the argument that names the game.
        first = next(iter(getattr(self.make_game, "args", ())), None)
        return f"{name}({first!r})" if isinstance(first, str) else name


def _keys(td: TensorDict) -> list[tuple[int, ...]]:
    """A row finds its game by its group and all that was said, so rows can be moved or copied."""
    pairs = zip(values(td, "group"), values(td, ("tokens", "prompt")), strict=True)
    return [(int(group), *tokens.tolist()) for group, tokens in pairs]


def _game_rows(prompts: Iterable[Any]) -> list[Row]:
    """Rows that each have a ``seed``, and any messages of their own under ``prompt``."""
    rows: list[Row] = []
    for each in prompts:
        row = dict(each) if isinstance(each, Mapping) else {"seed": each}
        if "messages" in row:
            row["prompt"] = row.pop("messages")
        seed = row.get("seed", _ANY)
        rows.append(row | {"seed": seed if seed == _ANY else as_count(seed, "seed", 0, 2**32 - 1)})
    if not rows:
        raise ValueError("There are no games to play. Give some seeds, such as range(100).")
    return rows


def _seeded(rows: Sequence[Row], first: int) -> list[Row]:
    return [{**row, "seed": n} if row["seed"] == _ANY else row for n, row in enumerate(rows, first)]


def _reward(play: Play, reward: Any) -> float:
    try:
        if reward is None or math.isfinite(reward):
            return math.nan if reward is None else float(reward)
    except TypeError:
        pass
    raise ValueError(f"{play} gave the reward {reward!r:.80}. Give a finite number, or None.")
