"""A transform that runs in a Ray actor, and stands in the graph like any other."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from workbench.chat.sources import HasPrompts
from workbench.cluster.actor import START_SECONDS, Actor, as_timeout
from workbench.cluster.start import gpu_count
from workbench.envs.acting import Policy, Tempered, tokenizer_of
from workbench.envs.base import EnvBase
from workbench.envs.graph.schedule import Node
from workbench.envs.graph.terms import RewardTerm
from workbench.envs.graph.transform import Compose, Transform, call
from workbench.envs.graph.view import View
from workbench.envs.specs import Composite, Spec

_KEYS = ("in_keys", "out_keys", "root_keys", "inverse_keys")
_TERM = ("weights", "shaping", "at_episode_end")
# A dead actor is built again, and the call is repeated. An input that kills it each time raises.
_RESTARTS = {"max_restarts": 20, "max_task_retries": 2}


def _declared(name: str) -> Any:
    return property(lambda self: self._describe()[name])


def _settings(owner: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def _holds_gpu_memory() -> bool:
    allocated = getattr(torch.get_device_module(), "memory_allocated", None)
    return allocated is not None and allocated() > 0


class RayTransform(Transform):
    """Builds a transform in an actor of its own, such as a reward model on another GPU.

    It declares the same keys and gives the same results, and only those keys travel. With
    ``env.concurrent = True``, several actors work at once. The transform's ``state_dict`` is kept
    here and sent with each call, so a restarted actor loses nothing, and copies of this object in
    other processes can share the one actor.

    Args:
        make: Returns the transform. It is called in the actor.
        options: Ray's actor options, such as ``{"num_gpus": 1}``.
        timeout: The most seconds to wait for a call.

    Example:
        >>> env.append_transform(wb.RayTransform(lambda: wb.Reward(load_judge(), batched=True)))
    """

    in_keys, out_keys, root_keys, inverse_keys = map(_declared, _KEYS)
    timeout: float
    _actor: Actor
    _facts: dict[tuple[str, ...], dict[str, Any]]  # What the actor declares, by the terms' names.
    _bound: tuple[Any, Any] | None = None
    _policy: Tempered | None = None

    def __new__(
        cls,
        make: Callable[[], Transform],
        *,
        options: Mapping[str, Any] | None = None,
        timeout: float = 600.0,
    ) -> "RayTransform":
        if isinstance(make, Transform) or not callable(make):
            raise TypeError(
                f"RayTransform takes a function that builds the transform, not {make!r}. Write "
                "RayTransform(lambda: ...), so that any model is loaded in the actor."
            )
        patience = max(as_timeout(timeout), START_SECONDS)
        options = _RESTARTS | dict(options or {})
        actor = Actor(partial(_Served, make), "The transform's actor", options)
        facts = actor.result(actor.submit(_Served.describe, None), patience)
        if "num_gpus" not in options and facts["on_gpu"] and gpu_count():
            logging.getLogger("workbench").warning(
                f"{facts['name']} has put its model on a GPU that its actor did not ask Ray for, "
                "where others may be too. Pass options={'num_gpus': 1}, or 0 to share that GPU."
            )
        # The graph adds up the terms that it knows by their class.
        self = object.__new__(_RayTerm if "weights" in facts else cls)
        vars(self).update({name: facts[name] for name in _TERM if name in facts})
        self.resources, self.inverse_drifts = [actor, *facts["names"]], facts["drifts"]
        self.timeout, self._actor = timeout, actor
        self._facts = {tuple(facts.get("weights", ())): facts}
        self.load_state_dict(facts["state"])
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass  # `__new__` does the work, since the class depends on what the actor builds.

    @property
    def has_inverse(self) -> bool:
        return self._describe()["has_inverse"]

    def forward(self, td: View) -> None:
        self._apply("forward", td, td)

    def inverse(self, td: View) -> None:
        self._apply("inverse", td, td)

    def step(self, root: View, td: View) -> None:
        self._apply("step", td, root, td)

    def reset(self, td: View, rows: Tensor | None) -> None:
        self._apply("reset", td, td, rows)

    def bind(self, env: EnvBase, policy: Policy | None) -> None:
        """The actor is shown the env's prompts, and the policy's tokenizer and settings."""
        if isinstance(policy, Tempered):
            self._policy = policy
        seen = env.prompts if isinstance(env, HasPrompts) else None, tokenizer_of(self._policy)
        if self._bound is None or any(a is not b for a, b in zip(seen, self._bound, strict=True)):
            self._call("bind", *seen)
            self._bound = seen

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return self._call("transform_observation_spec", spec)

    def transform_action_spec(self, spec: Spec) -> Spec:
        return self._call("transform_action_spec", spec)

    def set_seed(self, seed: int) -> None:
        self._call("set_seed", seed)

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"seed": self._seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state, self._seed = dict(state), state["seed"]

    def close(self) -> None:
        """End the actor."""
        self._actor.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts no actor of its own, and is bound anew.
        return object.__new__, (type(self),), vars(self) | {"_policy": None, "_bound": None}

    def __repr__(self) -> str:
        return f"Ray[{self._describe()['name']}]"

    def _describe(self) -> dict[str, Any]:
        # The graph may rename a term, and so its keys.
        weights = self.weights if isinstance(self, RewardTerm) else None
        if (names := tuple(weights or ())) not in self._facts:
            self._facts[names] = self._ask(_Served.describe, weights)
        return self._facts[names]

    def _apply(self, method: str, view: View, *args: Any) -> None:
        for key, value in self._call(method, view, *args).items():
            if value is None:
                del view[key]
            else:
                view[key] = value

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._actor.result(self._actor.submit(function, *args), self.timeout)

    def _call(self, method: str, *args: Any) -> Any:
        own = _settings(self, ("env_batch_size", *_TERM))
        policy = _settings(self._policy, ("temperature", "max_new_tokens", "version"))
        message = self.state_dict(), own, policy, method, args
        answer = self._ask(_Served.run, self._bound is not None and method != "bind", *message)
        if answer is None:  # The actor is a new one.
            answer = self._ask(_Served.run, self._bound, *message)
        self.load_state_dict(answer[1])
        return answer[0]


class _RayTerm(RayTransform, RewardTerm):
    """A ``RayTransform`` of a reward term."""


class _Served:
    """The actor's side."""

    def __init__(self, make: Callable[[], Transform]) -> None:
        self.transform = make()
        if not isinstance(self.transform, Transform) or isinstance(self.transform, Compose):
            raise TypeError(
                f"RayTransform's function must return one transform, not {self.transform!r:.80}."
            )
        self.policy, self.bound = SimpleNamespace(), False

    def describe(self, weights: dict[str, float] | None) -> dict[str, Any]:
        inner: Any = self.transform
        if weights is not None:
            inner.weights = weights
        names = (*_KEYS, "has_inverse", *(_TERM if isinstance(inner, RewardTerm) else ()))
        return {name: getattr(inner, name) for name in names} | {
            "name": repr(inner),
            "state": inner.state_dict(),
            "drifts": inner.inverse_drifts,
            "on_gpu": _holds_gpu_memory(),
            "names": [held for held in Node(inner).resources if isinstance(held, str)],
        }

    def bind(self, prompts: Any, tokenizer: Any) -> None:
        self.policy.format = SimpleNamespace(tokenizer=tokenizer)
        env = SimpleNamespace() if prompts is None else SimpleNamespace(prompts=prompts)
        self.transform.bind(cast(EnvBase, env), cast(Policy, self.policy))
        self.bound = True

    def run(
        self, binding: Any, state: Any, own: Any, settings: Any, method: str, args: tuple[Any, ...]
    ) -> tuple[Any, Any] | None:
        """The result and the new state; or None, if the caller must send its binding first."""
        if binding is True and not self.bound:
            return None
        inner = self.transform
        vars(inner).update(own)
        vars(self.policy).update(settings)
        inner.load_state_dict(state)
        if isinstance(binding, tuple):
            self.bind(*binding)
        if method == "forward":
            inner.check_works_on_stored_steps()
        if args and isinstance(args[0], View):
            result = call(inner, method, *args)
        else:
            result = getattr(self if method == "bind" else inner, method)(*args)
        return result, inner.state_dict()
