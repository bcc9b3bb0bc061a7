"""Games of four conventions behind one interface: Gymnasium's, GEM's, TextArena's and TRL's."""

import inspect
import math
from typing import Any

from workbench.chat.history import History, Message
from workbench.chat.sources import Row
from workbench.envs.chat.tools import Toolbox


class Gymnasium:
    """``reset(seed=)`` and ``step(reply)``. Each method may return an awaitable."""

    def __init__(self, game: Any) -> None:
        self.game = game

    def reset(self, row: Row) -> Any:
        return self.game.reset(seed=row["seed"], **{"options": row} if len(row) > 1 else {})

    def step(self, reply: Message) -> Any:
        return self.game.step(reply.text)

    def last_reward(self) -> Any:
        """A reward for the whole episode, however it ended."""

    def close(self) -> Any:
        return self.game.close() if hasattr(self.game, "close") else None


class Gem(Gymnasium):
    """A GEM game, which puts part of what the model must see, such as the board, in its info."""

    def reset(self, row: Row) -> Any:
        return self._whole(*super().reset(row))

    def step(self, reply: Message) -> Any:
        return self._whole(*super().step(reply))

    def _whole(self, observation: Any, *rest: Any) -> Any:
        parts = rest[-1].get("prefix"), observation, rest[-1].get("suffix")
        return "\n".join(part for part in parts if part), *rest


class TextArena(Gymnasium):
    """A TextArena game for one player, which gives its reward when it is closed."""

    def reset(self, row: Row) -> Any:
        self.game.reset(num_players=1, seed=row["seed"])
        self._shown = ""
        return self._news(), {}

    def step(self, reply: Message) -> Any:
        done, info = self.game.step(reply.text)
        return self._news(), 0.0, done, False, info

    def last_reward(self) -> Any:
        game, self.game = self.game, None
        return (game.close()[0] or {}).get(0)

    def _news(self) -> str:
        """Most of TextArena's wrappers repeat the whole game, which the model has seen."""
        _, seen = self.game.get_observation()
        if not isinstance(seen, str):  # With no wrapper it is new messages, and the player is 0.
            return "\n".join(text for sender, text, *_ in seen if sender != 0)
        shown, self._shown = self._shown, seen
        return seen.removeprefix(shown).strip()


class ToolMethods(Gymnasium):
    """A class for TRL's ``environment_factory``: its public methods are the model's tools."""

    def reset(self, row: Row) -> Any:
        methods = [name for name, _ in inspect.getmembers(type(self.game), inspect.isfunction)]
        names = [n for n in methods if n[0] != "_" and n not in ("reset", "get_reward", "close")]
        self._tools = Toolbox([getattr(self.game, name) for name in names], math.inf, 2**31)
        takes = inspect.signature(self.game.reset).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in takes.values())
        said = self.game.reset(**{k: v for k, v in row.items() if takes_all or k in takes})
        *earlier, last = History(row.get("prompt", ""))
        last = Message(last.role, last.content + (said or ""))
        return History([*earlier, last], self._tools.schemas), {}

    def step(self, reply: Message) -> Any:
        results = [self._tools.run([call])[0] for call in reply.tool_calls]  # One after another.
        return results, None, not results, False, {}

    def last_reward(self) -> Any:
        return self.game.get_reward() if hasattr(self.game, "get_reward") else None


def adapted(game: Any) -> Gymnasium:
    """The adapter for the convention that the game's methods show."""
    takes = inspect.signature(game.reset).parameters
    steps, scores, seeded = hasattr(game, "step"), hasattr(game, "get_reward"), "seed" in takes
    if seeded and not steps and not scores:
        raise TypeError("A game needs step(reply), or get_reward() if its methods are tools.")
    if not steps or (scores and not seeded):
        return ToolMethods(game)
    if any(kind.__module__ == "gem.core" for kind in type(game).__mro__):
        return Gem(game)
    return TextArena(game) if "num_players" in takes else Gymnasium(game)
