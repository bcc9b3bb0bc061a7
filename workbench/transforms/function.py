"""A transform made from plain functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from workbench.envs.blocking import resolved
from workbench.envs.graph.transform import Transform
from workbench.envs.graph.view import View
from workbench.envs.records import FLAGS, REWARDS, Key, as_keys, is_group, path
from workbench.envs.specs import Composite, NonTensor, Spec, Unbounded


class FunctionTransform(Transform):
    """Applies a function, sync or async, to entries of what the env returns.

    For example, `FunctionTransform(lambda x: 2 * x + 1, inverse=lambda y: (y - 1) / 2)`. The
    outer spec is found by calling `fn` once on a sample.

    Args:
        fn: From the values of `in_keys` to that of `out_keys`, or to a tuple if there are several.
            None makes a transform that has only an inverse, such as one for `"action"`.
        in_keys: The inner entries.
        out_keys: The outer entries. By default the same.
        inverse: From the values of `out_keys` back to those of `in_keys`.
        action_spec: The outer action spec, if `inverse` changes it.
        resources: Names or objects that it needs alone when transforms run concurrently.
    """

    def __init__(
        self,
        fn: Callable[..., Any] | None,
        in_keys: Key | Sequence[Key] = "observation",
        out_keys: Key | Sequence[Key] | None = None,
        *,
        inverse: Callable[..., Any] | None = None,
        action_spec: Spec | None = None,
        resources: Sequence[object] = (),
    ) -> None:
        given = [each for each in (fn, inverse) if each is not None]
        if not given or not all(map(callable, given)):
            raise TypeError(f"Give a function as fn, inverse or both, not {fn!r} and {inverse!r}.")
        self.fn, self.inverse_fn, self.action_spec = fn, inverse, action_spec
        self.inner = list(as_keys(in_keys))
        self.outer = self.inner if out_keys is None else list(as_keys(out_keys))
        keys = (self.inner, self.outer) if fn else ([], [])
        super().__init__(*keys, inverse_keys=self.inner + self.outer, resources=resources)

    @property
    def has_inverse(self) -> bool:
        return self.inverse_fn is not None

    def forward(self, td: View) -> None:
        if self.fn:
            _apply(self.fn, td, self.inner, self.outer)

    def inverse(self, td: View) -> None:
        if self.inverse_fn and all(key in td for key in self.outer):
            _apply(self.inverse_fn, td, self.outer, self.inner)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        observed = [key for key in self.outer if path(key)[0] not in (*FLAGS, *REWARDS)]
        if self.fn and observed and all(key in spec for key in self.inner):
            size = self.env_batch_size
            sample = spec.rand(size, torch.Generator().manual_seed(0))
            results = _call(self.fn, [sample[key] for key in self.inner], self.outer)
            for key, result in zip(self.outer, results, strict=True):
                if key in observed:
                    spec[key] = _spec_like(
                        TensorDict({}, size).set("x", result).get("x"), len(size)
                    )
        return spec

    def transform_action_spec(self, spec: Spec) -> Spec:
        return self.action_spec or spec

    def __repr__(self) -> str:
        fn = self.fn or self.inverse_fn
        return f"FunctionTransform({getattr(fn, '__name__', type(fn).__name__)})"


def _spec_like(value: Any, batch_dims: int) -> Spec:
    if isinstance(value, torch.Tensor):
        return Unbounded(value.shape[batch_dims:], value.dtype)
    if is_group(value):
        return Composite({key: _spec_like(part, batch_dims) for key, part in value.items()})
    return NonTensor()


def _call(fn: Callable[..., Any], inputs: list[Any], keys: list[Key]) -> Sequence[Any]:
    result = resolved(fn(*inputs))
    results = [result] if len(keys) == 1 else result
    if result is None or not isinstance(results, tuple | list) or len(results) != len(keys):
        raise ValueError(f"the function must return a value for each of {keys}, not {result!r:.80}")
    return results


def _apply(fn: Callable[..., Any], td: View, inputs: list[Key], outputs: list[Key]) -> None:
    for key, result in zip(outputs, _call(fn, [td[key] for key in inputs], outputs), strict=True):
        td[key] = result
