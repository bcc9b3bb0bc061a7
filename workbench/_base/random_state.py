"""The states of random generators, as JSON values."""

import base64
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def global_states() -> dict[str, Any]:
    """A reward function, a simulated user or dropout may draw from any global generator."""
    kind, keys, *rest = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "torch": to_text(torch.get_rng_state()),
        "python": [version, _encode(np.array(words, "<u4")), gauss],
        "numpy": [kind, _encode(np.asarray(keys, "<u4")), *rest],
        "devices": {
            device.type: [to_text(module.get_rng_state(each)) for each in _indices(module)]
            for device, module in _accelerators()
            # Asking for the state would start a GPU that this process does not use.
            if not hasattr(module, "is_initialized") or module.is_initialized()
        },
    }


def restore_globals(states: dict[str, Any]) -> None:
    torch.set_rng_state(from_text(states["torch"]))
    version, words, gauss = states["python"]
    random.setstate((version, tuple(_decode(words, "<u4").tolist()), gauss))
    kind, keys, position, has_gauss, cached = states["numpy"]
    np.random.set_state((kind, _decode(keys, "<u4"), position, has_gauss, cached))
    for device, module in _accelerators():  # The states may come from another machine.
        texts = states.get("devices", {}).get(device.type)
        for text, index in zip(texts, _indices(module), strict=False) if texts else ():
            module.set_rng_state(from_text(text), index)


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


@contextmanager
def side_stream(number: int) -> Iterator[None]:
    """Like ``preserved``, but the CPU's generators give other draws for each ``number``."""
    with preserved():
        random.seed(seed := int(torch.randint(2**62, (), device="cpu")) + number)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def to_text(state: torch.Tensor) -> str:
    return _encode(state.numpy())


def from_text(text: str) -> torch.Tensor:
    return torch.tensor(_decode(text, "u1"))


def _accelerators() -> list[tuple[torch.device, Any]]:
    """The accelerator that torch finds, with its module, if it has a global generator."""
    device = torch.accelerator.current_accelerator(check_available=True)
    found = [] if device is None else [(device, torch.get_device_module(device))]
    return [(device, module) for device, module in found if hasattr(module, "get_rng_state")]


def _indices(module: Any) -> list[int]:
    """The current device comes first, so that under torchrun each rank gets rank 0's state."""
    first, count = getattr(module, "current_device", int)(), module.device_count()
    return [(first + offset) % count for offset in range(count)]


def _encode(numbers: np.ndarray) -> str:
    return base64.b64encode(numbers.tobytes()).decode()


def _decode(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
