"""Transforms that prepare observations for a network."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.graph.transform import Transform
from workbench.envs.graph.view import View
from workbench.envs.records import Key
from workbench.envs.specs import Bounded, Categorical, Composite, Unbounded


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def _tensor(td: View, key: Key) -> Tensor:
    if not isinstance(value := td[key], Tensor):
        raise TypeError(f"{key!r} is not a tensor. Name one with key=, as in ('observation', 'x')")
    return value


class ObservationNorm(Transform):
    """Replaces an observation by `(observation - loc) / scale`.

    Given neither `loc` nor `scale`, it keeps the running mean and standard deviation of each
    element, over the observations that the env has returned.

    Attributes:
        frozen: Set it to stop the running statistics, as for evaluation.
    """

    def __init__(self, loc: Any = None, scale: Any = None, key: Key = "observation") -> None:
        super().__init__([key], [key])
        self.key, self.frozen = key, loc is not None or scale is not None
        self.loc = torch.as_tensor(0.0 if loc is None else loc, dtype=torch.float64)
        self.scale = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float64)
        if not (self.loc.isfinite().all() and (self.scale.isfinite() & (self.scale > 0)).all()):
            raise ValueError(f"loc must be finite and scale positive, not {loc} and {scale}.")
        self._count, self._squares = 0, torch.zeros((), dtype=torch.float64)
        self._fixed, self.inverse_drifts = self.frozen, not self.frozen
        self._dtype: torch.dtype | None = None

    def _observe(self, td: View, rows: Tensor | None) -> None:
        value = _tensor(td, self.key)
        self._dtype = value.dtype
        if self.frozen or self._fixed:
            return
        value = value.detach().cpu().double()
        value = value.reshape(-1, *value.shape[len(td.batch_size) :])
        value = value if rows is None else value[rows.flatten().cpu()]
        if not value.isfinite().all():
            raise ValueError(f"{self.key!r} is not finite, and would spoil the running statistics")
        if len(value):  # Welford's update, for a batch.
            self._count += len(value)
            before = value - self.loc
            self.loc = self.loc + before.sum(0) / self._count
            self._squares = self._squares + (before * (value - self.loc)).sum(0)
            deviation = (self._squares / self._count).sqrt()
            self.scale = torch.where(deviation > 1e-8, deviation, 1.0)

    def reset(self, td: View, rows: Tensor | None) -> None:
        if self.key in td:
            self._observe(td, rows)
            self.forward(td)

    def step(self, root: View, td: View) -> None:
        self._observe(td, None)
        self.forward(td)

    def _apply(self, value: Tensor) -> Tensor:
        value = value.to(_floating(value.dtype))
        return (value - self.loc.to(value)) / self.scale.to(value)

    def forward(self, td: View) -> None:
        value = _tensor(td, self.key)
        for name, given in (("loc", self.loc), ("scale", self.scale)):
            pairs = zip(given.shape[::-1], value.shape[::-1], strict=False)
            if given.ndim > value.ndim or any(a not in (1, b) for a, b in pairs):
                raise ValueError(
                    f"its {name} has shape {[*given.shape]}, but {self.key!r} has {[*value.shape]}"
                )
        td[self.key] = self._apply(value)

    def inverse(self, td: View) -> None:
        value = td[self.key].to(_floating(td[self.key].dtype))
        value = value * self.scale.to(value) + self.loc.to(value)
        whole = self._dtype is not None and not self._dtype.is_floating_point
        td[self.key] = value.round().to(self._dtype) if whole else value

    def transform_observation_spec(self, spec: Composite) -> Composite:
        inner = spec[self.key]
        dtype = _floating(inner.dtype)
        if self._fixed and isinstance(inner, Bounded):
            spec[self.key] = Bounded(self._apply(inner.low), self._apply(inner.high), None, dtype)
        else:
            spec[self.key] = Unbounded(inner.shape, dtype)
        return spec

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name).tolist() for name in ("loc", "scale", "_squares")}
        return super().state_dict() | tensors | {"count": self._count, "frozen": self.frozen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._count, self.frozen = state["count"], state["frozen"]
        for name in ("loc", "scale", "_squares"):
            setattr(self, name, torch.tensor(state[name], dtype=torch.float64))


class CatFrames(Transform):
    """Joins the last `n` observations along `dim`, oldest first.

    An episode starts with `n` copies of its first frame. The inverse gives the newest frame.

    Args:
        n: The number of frames.
        dim: Counted from the end, such as -3 for the channels of an image.
        key: The observation.
    """

    _per_env = True

    def __init__(self, n: int, dim: int = -1, key: Key = "observation") -> None:
        if dim >= 0:
            raise ValueError(f"dim must be negative, so that it holds for any batch, not {dim}.")
        super().__init__([key], [key])
        self.n, self.dim, self.key = as_count(n, "n"), dim, key
        self._frames: Tensor | None = None

    def bind(self, env: EnvBase, policy: Policy | None) -> None:
        if not env.batch_locked:
            raise ValueError("CatFrames keeps frames for each row, so it needs a batch-locked env.")

    def reset(self, td: View, rows: Tensor | None) -> None:
        frame = _tensor(td, self.key)
        if frame.ndim + self.dim < len(td.batch_size):
            shape = [*frame.shape[len(td.batch_size) :]]
            raise ValueError(f"{self.key!r} has shape {shape} a row, which has no dim {self.dim}")
        frames = torch.cat([frame] * self.n, self.dim)
        if rows is not None and self._frames is not None:
            frames[~rows] = self._frames[~rows]
        self._frames, td[self.key] = frames, frames.clone()

    def step(self, root: View, td: View) -> None:
        if self._frames is None:
            raise RuntimeError("it has no frames yet. Call reset first")
        frame = td[self.key]
        width = frame.shape[self.dim]
        kept = self._frames.narrow(self.dim, width, width * (self.n - 1))
        self._frames = torch.cat([kept, frame], self.dim)
        td[self.key] = self._frames.clone()

    def inverse(self, td: View) -> None:
        frames = td.entry(self.key)
        if frames.shape[self.dim] % self.n:
            raise ValueError(f"{self.key!r} of shape {[*frames.shape]} is not {self.n} frames")
        td[self.key] = frames.chunk(self.n, self.dim)[-1]

    def transform_observation_spec(self, spec: Composite) -> Composite:
        inner = spec[self.key]
        shape = torch.cat([torch.empty(inner.shape)] * self.n, self.dim).shape
        if isinstance(inner, Bounded):
            low, high = (torch.cat([side] * self.n, self.dim) for side in (inner.low, inner.high))
            spec[self.key] = Bounded(low, high, shape, inner.dtype)
        elif isinstance(inner, Categorical):
            spec[self.key] = Categorical(inner.n, shape, inner.dtype)
        else:
            spec[self.key] = Unbounded(shape, inner.dtype)
        return spec

    def state_dict(self) -> dict[str, Any]:
        held = self._frames
        frames = None if held is None else [held.tolist(), str(held.dtype).removeprefix("torch.")]
        return super().state_dict() | {"frames": frames}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        held = state["frames"]
        self._frames = (
            None if held is None else torch.tensor(held[0], dtype=getattr(torch, held[1]))
        )
