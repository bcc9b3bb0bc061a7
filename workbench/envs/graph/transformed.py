"""An env seen through transforms."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict

from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.graph.schedule import TransformGraph
from workbench.envs.graph.terms import RewardTerm
from workbench.envs.graph.transform import Compose, Transform
from workbench.envs.graph.view import lookup
from workbench.envs.records import FLAGS, REWARDS, Entries, own, path, wrap
from workbench.envs.seeding import derive
from workbench.envs.specs import Composite

STATE_VERSION = 1
# Holds the base env's own values of entries that a transform changed and cannot change back.
INNER = "_inner"


def _for_one_env(transforms: Sequence[Transform]) -> tuple[Transform, ...]:
    return tuple(copy.copy(t) if t._per_env else t for t in Compose(*transforms))


class TransformedEnv(EnvBase):
    """An env whose outputs go forward through transforms, and whose inputs go back through them.

    Attributes that it lacks are looked up on the base env.

    Args:
        env: The base env. A `TransformedEnv` contributes its transforms and is left as it is.
        transforms: In the order in which they run forward.
        concurrent: Run independent transforms at the same time, with the same result: True for
            threads, or a `concurrent.futures.Executor`. It can be set later, as an attribute.

    Attributes:
        graph: The transforms' dependencies and times, which a notebook draws.
    """

    _trusted = True

    def __init__(
        self, env: EnvBase, *transforms: Transform, concurrent: bool | Executor | None = None
    ) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"Expected an env, not {env!r}. Wrap a Gymnasium env in wb.GymEnv.")
        transforms = _for_one_env(transforms)
        if isinstance(env, TransformedEnv):
            concurrent = env.concurrent if concurrent is None else concurrent
            transforms, env = (*env.transforms, *transforms), env.base_env
        self.base_env = env
        self.batch_size, self.batch_locked = env.batch_size, env.batch_locked
        self.concurrent = concurrent or False
        self._build(transforms)

    def _build(self, transforms: Sequence[Transform]) -> None:
        graph, actions = TransformGraph(transforms), self.base_env.action_spec
        for transform in graph.transforms:
            actions = None if actions is None else transform.transform_action_spec(actions)
        self.graph, self.action_spec = graph, actions
        for i, transform in enumerate(graph.transforms):
            if transform._seed is None and self._seed is not None:
                transform.set_seed(derive(self._seed, i + 1))
            transform.env_batch_size = self.batch_size
            transform._fix_seed()  # Now, since threads would draw their seeds in any order.
        self._term_keys = [
            key for t in graph.transforms if isinstance(t, RewardTerm) for key in t.term_keys
        ]
        lossy = [key for node in graph.nodes if node.one_way for key in node.access.writes]
        self._one_way = {path(key)[0] for key in lossy} - {*FLAGS, *REWARDS}
        vars(self).pop("observation_spec", None)

    @property
    def concurrent(self) -> bool | Executor:
        """Whether independent transforms run at the same time, or the executor that runs them."""
        return self._concurrent

    @concurrent.setter
    def concurrent(self, value: bool | Executor) -> None:
        if isinstance(value, ProcessPoolExecutor):
            raise TypeError(
                "A process pool would run a new copy of each transform at every step, and lose its "
                "state and its generator. Use concurrent=True."
            )
        if not isinstance(value, bool) and not hasattr(value, "submit"):
            raise TypeError(f"concurrent must be True, False or an Executor, not {value!r}.")
        self._concurrent = value

    @property
    def transforms(self) -> tuple[Transform, ...]:  # type: ignore[override]
        """The transforms, in the order of appending."""
        return tuple(self.graph.transforms)

    def append_transform(self, transform: Transform) -> "TransformedEnv":
        """Add a transform to this env, after the others, and return the env."""
        old = self.graph
        self._build([*self.transforms, *_for_one_env([transform])])
        old.close()
        return self

    def without_shaping(self) -> "TransformedEnv":
        """The same base env and transforms, less the shaping terms, for evaluation."""
        kept = [t for t in self.transforms if not (isinstance(t, RewardTerm) and t.shaping)]
        return TransformedEnv(self.base_env, *kept, concurrent=self.concurrent)

    def with_prompts(self, *args: Any, **kwargs: Any) -> "TransformedEnv":
        """The same transforms around `base_env.with_prompts(...)`."""
        env = self.base_env.with_prompts(*args, **kwargs)  # type: ignore[attr-defined]
        return TransformedEnv(env, *self.transforms, concurrent=self.concurrent)

    @cached_property
    def observation_spec(self) -> Composite | None:  # type: ignore[override]
        spec = self.base_env.observation_spec
        for transform in self.transforms:
            spec = None if spec is None else transform.transform_observation_spec(Composite(spec))
        return spec

    def _reset(self, td: TensorDict | None) -> TensorDict:
        given, rows, size = None, None, self.batch_size
        if td is not None:
            size = td.batch_size
            given, _ = self.graph.inverse(dict(td.items()), size)
            given.pop(INNER, None)
            rows = given["_reset"].squeeze(-1) if "_reset" in given else None
        inner, size = self.base_env.reset_entries(given, size)
        outer = self.graph.forward(inner, size, None, rows, self.concurrent)
        outer = self._with_inner(inner, outer, size)
        return wrap(outer if self._trusted else own(outer), size)

    def step_entries(self, root: Entries, size: torch.Size) -> Entries:
        given, roots = self.graph.inverse(root, size)
        if INNER in given:
            given = given | dict(given[INNER].items())
            del given[INNER]
        inner = self.base_env.step_entries(given, size)
        for key in self._term_keys:
            if lookup(inner, key) is not None:
                raise ValueError(f"The base env also writes {key}. Give the term another name.")
        outer = self.graph.forward(inner, size, roots, None, self.concurrent)
        return self._with_inner(inner, outer, size)

    def _with_inner(self, inner: Entries, outer: Entries, size: torch.Size) -> Entries:
        if not self.base_env.reads_only_action:  # It may keep its state in the TensorDict.
            changed = {key: value for key, value in inner.items() if key in self._one_way}
            if changed:
                outer[INNER] = wrap(changed, size)
        return outer

    def bind(self, policy: Policy | None) -> None:
        self.base_env.bind(policy)
        for transform in self.transforms:
            transform.bind(self.base_env, policy)

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self.base_env.set_seed(seed)
        # The random policy must not replay the base env's own draws.
        self.generator.manual_seed(derive(seed, 0))
        for i, transform in enumerate(self.transforms):
            transform.set_seed(derive(seed, i + 1))

    def state_dict(self) -> dict[str, Any]:
        """The state of the base env and of each transform, as values that JSON can hold."""
        return super().state_dict() | {
            "version": STATE_VERSION,
            "base_env": self.base_env.state_dict(),
            "transforms": [[type(t).__name__, t.state_dict()] for t in self.transforms],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, into an env with the same transforms."""
        if state.get("version") != STATE_VERSION or "transforms" not in state:
            raise ValueError(
                f"This is not a TransformedEnv state of version {STATE_VERSION} (its version is "
                f"{state.get('version')!r}). Load it into the kind of env that saved it."
            )
        saved = [name for name, _ in state["transforms"]]
        own = [type(transform).__name__ for transform in self.transforms]
        if saved != own:
            raise ValueError(
                f"The state was saved with the transforms {saved}, but this env has {own}. "
                "Append the same transforms in the same order."
            )
        self.base_env.load_state_dict(state["base_env"])
        super().load_state_dict(state)
        for transform, (_, part) in zip(self.transforms, state["transforms"], strict=True):
            transform.load_state_dict(part)

    def close(self) -> None:
        self.graph.close()
        self.base_env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self.base_env is self or hasattr(type(self), name):
            return object.__getattribute__(self, name)  # Raises the real error.
        return getattr(self.base_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name[0] == "_" or name in vars(self) or hasattr(type(self), name)
        if not ours and "graph" in vars(self) and hasattr(self.base_env, name):
            setattr(self.base_env, name, value)  # Here it would only hide the base env's.
        else:
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts = [type(self.base_env).__name__, *map(repr, self.transforms)]
        return f"TransformedEnv({', '.join(parts)})"

    def _repr_html_(self) -> str:
        return self.graph._repr_html_()
