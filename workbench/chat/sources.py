"""Where an env's prompts come from."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol, runtime_checkable

Row = Mapping[str, Any]


@runtime_checkable
class HasPrompts(Protocol):
    """An env whose rows are known in advance, so that a reward can check their columns."""

    prompts: Sequence[Row]


@runtime_checkable
class PromptSource(Protocol):
    """Gives a ``ChatEnv`` its next prompts, and has a state so that a run can resume.

    A source may also have ``observe(prompts, rewards)``, to which a trainer gives each step's rows
    and a list of rewards for each, and ``set_seed(seed)``, which the env's ``set_seed`` calls.
    """

    def next_prompts(self, count: int) -> Sequence[Any]:
        """``count`` prompts: strings, message lists or rows."""

    def state_dict(self) -> dict[str, Any]:
        """What ``load_state_dict`` needs to go on from here, as plain values or tensors."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what ``state_dict`` returned."""


@dataclass
class PromptList:
    """A ``PromptSource`` that cycles through rows, with ``shuffle`` in a new order on each pass."""

    prompts: Sequence[Row] = field(default=(), repr=False)
    shuffle: bool = True
    seed: int = 0
    position: int = 0

    def next_prompts(self, count: int) -> Sequence[Row]:
        size = len(self.prompts)
        places = [divmod(self.position + i, size) for i in range(count)]
        self.position += count
        indices = [_order(size, self.seed, epoch)[i] if self.shuffle else i for epoch, i in places]
        return [self.prompts[i] for i in indices]

    def set_seed(self, seed: int) -> None:
        self.seed, self.position = seed, 0

    def state_dict(self) -> dict[str, Any]:
        return {"rows": len(self.prompts), "seed": self.seed, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["rows"] != len(self.prompts):
            raise ValueError(
                f"The state is of an env with {state['rows']} prompts, but this one has "
                f"{len(self.prompts)}. Give it the same data."
            )
        self.seed, self.position = state["seed"], state["position"]


@lru_cache(maxsize=8)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(size), size)
