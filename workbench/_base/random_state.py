"""The states of random generators, as JSON values."""

import base64
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def global_states() -> dict[str, Any]:
    """A reward function or a simulated user may draw from any of the three global generators."""
    kind, keys, *rest = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "torch": to_text(torch.get_rng_state()),
        "python": [version, _encode(np.array(words, "<u4")), gauss],
        "numpy": [kind, _encode(np.asarray(keys, "<u4")), *rest],
    }


def restore_globals(states: dict[str, Any]) -> None:
    torch.set_rng_state(from_text(states["torch"]))
    version, words, gauss = states["python"]
    random.setstate((version, tuple(_decode(words, "<u4").tolist()), gauss))
    kind, keys, position, has_gauss, cached = states["numpy"]
    np.random.set_state((kind, _decode(keys, "<u4"), position, has_gauss, cached))


class GlobalGenerators:
    """The global generators, as an object whose state can be saved and restored."""

    state_dict = staticmethod(global_states)
    load_state_dict = staticmethod(restore_globals)


@contextmanager
def preserved() -> Iterator[None]:
    """A block after which the global generators are as they were before it."""
    states = global_states()
    try:
        yield
    finally:
        restore_globals(states)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def to_text(state: torch.Tensor) -> str:
    return _encode(state.numpy())


def from_text(text: str) -> torch.Tensor:
    return torch.tensor(_decode(text, "u1"))


def _encode(numbers: np.ndarray) -> str:
    return base64.b64encode(numbers.tobytes()).decode()


def _decode(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
