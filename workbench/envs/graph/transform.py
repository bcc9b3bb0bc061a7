"""The transform interface, and how a transform's methods are called."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.blocking import resolved
from workbench.envs.graph.view import Access, View, Written, lookup, merge
from workbench.envs.records import FLAGS, Key, as_keys, overlap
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
    inverse_drifts = False  # Whether the inverse can miss an earlier forward's input.
    _per_env = False  # Whether it holds something of its env, so that each env takes a copy.
    env_batch_size: Sequence[int] = ()  # Of the env that it was last appended to.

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

    def check_works_on_stored_steps(self) -> None:
        """Raise if the transform's results need more than `forward` gives."""
        if type(self).forward is Transform.forward and self.out_keys:
            raise TypeError(f"{self} follows live episodes. Append it to an env instead.")

    def _access(self) -> Access:
        reads, writes = as_keys(self.in_keys), as_keys(self.out_keys)
        flags = () if set(writes).isdisjoint(FLAGS) else FLAGS  # They are kept consistent.
        return Access(reads + flags, writes + flags, "in_keys", "out_keys")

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

    def bind(self, env: EnvBase, policy: Policy | None) -> None:
        """Meet the base env and the policy before a rollout, and refuse what cannot work."""

    def transform_observation_spec(self, spec: Composite) -> Composite:
        """The outer observation spec, from a copy of the inner one."""
        return spec

    def transform_action_spec(self, spec: Spec) -> Spec:
        """The outer action spec, from the inner one."""
        return spec

    def __call__(self, td: TensorDict) -> TensorDict:
        """Apply `forward` to stored steps, at the root and under `"next"`, and return a copy."""
        size, root = td.batch_size, dict(td.items())
        parts = [root, dict(root["next"].items())] if "next" in root else [root]
        for transform in Compose(self):
            transform.check_works_on_stored_steps()
            inputs = as_keys(transform.in_keys)
            ready = [part for part in parts if any(lookup(part, k) is not None for k in inputs)]
            for part in ready or parts:  # If no part has the inputs, the error names the key.
                view = View(part, size, transform._access())
                merge(part, call(transform, "forward", view, view), size)
        if "next" in root:
            root["next"] = TensorDict(parts[1], size)
        return TensorDict(root, size, device=td.device)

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


def call(transform: Transform, method: str, view: View, *args: Any) -> Written:
    """Call one of a transform's methods with `args`, and return what it wrote to `view`."""
    try:
        result = getattr(transform, method)(*args)
        if result is not None and result is not view:
            _absorb(resolved(result), view)
        for each in args:
            if type(each) is View:
                each.check_unchanged()
        if method != "inverse" and not view.written.keys().isdisjoint(FLAGS):
            _settle_flags(view)
    except Exception as error:
        said = error.args[0] if isinstance(error, LookupError) and error.args else error
        kind = "" if type(error) is LookupError else f"{type(error).__name__}: "
        parts = [f"{transform} failed in {method}: {kind}{said}", *getattr(error, "__notes__", ())]
        raise TransformError(" ".join(parts)) from error
    return view.written


def _absorb(result: Any, view: View) -> None:
    if isinstance(result, TensorDictBase):
        keys = result.keys(True, True, is_leaf=lambda kind: not issubclass(kind, TensorDict))
        result = {key: result.get(key) for key in keys}
    if isinstance(result, Mapping):
        for key, value in result.items():
            if not view.holds(key, value):  # A module hands its inputs back with its results.
                view[key] = value
    elif result is not None and result is not view:
        raise TypeError(f"it returned a {type(result).__name__}. Set the result: td[key] = value")


def _settle_flags(view: View) -> None:
    shape = (*view.batch_size, 1)
    done, terminated, truncated = (view.entry(flag).reshape(shape).bool() for flag in FLAGS)
    if "done" in view.written:
        truncated = done & truncated
        terminated = done & (terminated | ~truncated)
    view["done"] = terminated | truncated
    view["terminated"], view["truncated"] = terminated, truncated
