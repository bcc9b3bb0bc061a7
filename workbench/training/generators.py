"""The states of random generators, as JSON values."""

import base64
import random
from typing import Any

import numpy as np
import torch


def global_states() -> dict[str, Any]:
    """A reward function or a simulated user may draw from any of the three global generators."""
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": to_text(torch.get_rng_state()),
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
    }


def restore_globals(states: dict[str, Any]) -> None:
    torch.set_rng_state(from_text(states["torch"]))
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(states["numpy"]))


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def to_text(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def from_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
