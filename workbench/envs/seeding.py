"""A private random generator that can be seeded, saved and restored."""

import base64
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from workbench._base.arguments import as_count


def derive(seed: int, stream: int) -> int:
    """A seed for the numbered stream, unrelated to those of neighbouring seeds and streams."""
    return int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])


class Seeded:
    """Gives envs and transforms a `generator` of their own."""

    _seed: int | None = None

    def _fix_seed(self) -> int:
        if self._seed is None:  # Unseeded objects follow torch.manual_seed.
            self._seed = int(torch.randint(2**31, (), device="cpu"))
        return self._seed

    @cached_property
    def generator(self) -> torch.Generator:
        """The CPU generator to draw from, in place of torch's global one."""
        return torch.Generator().manual_seed(self._fix_seed())

    def set_seed(self, seed: int) -> None:
        """Make everything that follows repeatable."""
        self._seed = as_count(seed, "seed", 0)
        if "generator" in vars(self):
            self.generator.manual_seed(self._seed)

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` needs to carry on exactly, as values that JSON can hold."""
        state: dict[str, Any] = {"seed": self._seed}
        if "generator" in vars(self):
            state["generator"] = base64.b64encode(self.generator.get_state().numpy().data).decode()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a state that `state_dict` gave."""
        self._seed = state["seed"]
        if "generator" in state:
            data = bytearray(base64.b64decode(state["generator"]))
            self.generator.set_state(torch.frombuffer(data, dtype=torch.uint8))
        else:
            vars(self).pop("generator", None)
