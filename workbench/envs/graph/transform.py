"""The transform interface."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from workbench.envs.graph.view import View
from workbench.envs.records import Key, as_keys, overlap
from workbench.envs.seeding import Seeded
from workbench.envs.specs import Composite, Spec


class TransformError(RuntimeError):
    """A transform failed. The message names it, and `__cause__` is what it raised."""


class Transform(Seeded):
    """Changes what an env returns (forward), and what goes into it (inverse).

    A subclass declares its keys and writes `forward`, `inverse` or both. Each gets a view of the
    declared keys, sets its results there, and may be `async`::

        class AddTen(wb.Transform):
            in_keys = out_keys = ["observation"]

            def forward(self, td):
                td["observation"] = td["observation"] + 10

    Attributes:
        in_keys: What it reads of the env's output: a reset's result, or a step's `"next"`.
        out_keys: What it writes or removes there.
        root_keys: What `step` reads of the step's input, such as `"action"`.
        inverse_keys: What `inverse` reads and writes; by default the in and out keys. The
            inverse is skipped when none of them is present.
        resources: Names or objects that it needs alone. Transforms that share one take turns.
        generator: Its own random generator, which keeps concurrent runs repeatable.
    """

    in_keys: Sequence[Key] = ()
    out_keys: Sequence[Key] = ()
    root_keys: Sequence[Key] = ()
    inverse_keys: Sequence[Key] = ()
    resources: Sequence[object] = ()
    _inverse_drifts = False  # Whether the inverse can miss an earlier forward's input.
    _per_env = False  # Whether it holds something of its env, so that each env takes a copy.
    _batch_size: Sequence[int] = ()  # Of the env that it was last appended to.

    def __init__(
        self,
        in_keys: Sequence[Key] | None = None,
        out_keys: Sequence[Key] | None = None,
        *,
        root_keys: Sequence[Key] | None = None,
        inverse_keys: Sequence[Key] | None = None,
        resources: Sequence[object] | None = None,
    ) -> None:
        keys = dict(in_keys=in_keys, out_keys=out_keys, root_keys=root_keys)
        for name, value in (keys | {"inverse_keys": inverse_keys}).items():
            if value is not None:
                setattr(self, name, list(as_keys(value)))
        if resources is not None:
            self.resources = resources

    @property
    def has_inverse(self) -> bool:
        """Whether it changes what goes into the env."""
        return type(self).inverse is not Transform.inverse

    def forward(self, td: View) -> Any:
        """Change what a reset or a step returned."""

    def inverse(self, td: View) -> Any:
        """Change what goes into a reset or a step, from the outer space to the inner."""

    def step(self, root: View, td: View) -> Any:
        """Change what a step returned, given its input `root`. By default, `forward`."""
        return self.forward(td)

    def reset(self, td: View, rows: Tensor | None) -> Any:
        """Change what a reset returned. By default, `forward`, if its inputs are there.

        `rows` (bool, `[*batch]`) marks the rows of a partial reset, and is None for a full one.
        What is written for the other rows is ignored.
        """
        inputs = as_keys(self.in_keys)
        present = [key for key in inputs if key in td]
        if len(present) == len(inputs):
            return self.forward(td)
        changed = [k for k in present if any(overlap(k, out) for out in as_keys(self.out_keys))]
        if changed and type(self).forward is not Transform.forward:
            raise KeyError(
                f"a reset gives no {next(key for key in inputs if key not in present)!r}, so the "
                f"first {changed[0]!r} would skip it. Give it a reset(self, td, rows) method."
            )
        return None

    def bind(self, env: Any, policy: Any) -> None:
        """Meet the base env and the policy before a rollout, and refuse what cannot work."""

    def transform_observation_spec(self, spec: Composite) -> Composite:
        """The outer observation spec, from a copy of the inner one."""
        return spec

    def transform_action_spec(self, spec: Spec) -> Spec:
        """The outer action spec, from the inner one."""
        return spec

    def __call__(self, td: TensorDict) -> TensorDict:
        """Apply `forward` to stored steps, at the root and under `"next"`, and return a copy."""
        from workbench.envs.graph.schedule import TransformGraph

        return TransformGraph([self]).apply(td)

    def __repr__(self) -> str:
        return type(self).__name__


class Compose(Transform):
    """Several transforms as one: forward from first to last, inverse from last to first."""

    def __init__(self, *transforms: Transform) -> None:
        self.transforms: list[Transform] = []
        for item in transforms:
            if not isinstance(item, Transform):
                raise TypeError(
                    f"Expected a Transform instance, not {item!r}. Wrap a reward function in "
                    "wb.Reward(fn), and another function in wb.FunctionTransform(fn, in_keys)."
                )
            self.transforms += item if isinstance(item, Compose) else [item]

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def __getitem__(self, index: int) -> Transform:
        return self.transforms[index]

    def __len__(self) -> int:
        return len(self.transforms)

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self))})"
