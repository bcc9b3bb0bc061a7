"""Let a policy act in a range of its own."""

import math

import torch

from workbench.envs.graph.transform import Transform
from workbench.envs.graph.view import View
from workbench.envs.specs import Bounded, Spec


class ActionScaling(Transform):
    """Maps actions from `low`..`high` onto the env's bounds. Actions outside are clipped."""

    inverse_keys = ("action",)
    _per_env = True

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"low must be below high, and both finite, not {low} and {high}.")
        self.low, self.high = low, high
        self._inner: Bounded | None = None

    def transform_action_spec(self, spec: Spec) -> Spec:
        if not (
            isinstance(spec, Bounded)
            and spec.dtype.is_floating_point
            and (spec.high - spec.low).isfinite().all()
        ):
            raise ValueError(f"ActionScaling needs real actions with finite bounds, not {spec}.")
        self._inner = spec
        return Bounded(self.low, self.high, spec.shape, spec.dtype)

    def inverse(self, td: View) -> None:
        if self._inner is None:
            raise ValueError("the env has no action_spec to take bounds from. Give it a Bounded")
        action = td["action"].to(self._inner.dtype)
        share = ((action - self.low) / (self.high - self.low)).clamp(0, 1)
        td["action"] = torch.lerp(self._inner.low.to(share), self._inner.high.to(share), share)
