"""A transform that runs in a Ray actor, and stands in the graph like any other."""

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from workbench.cluster.actor import START_SECONDS, Actor, as_timeout
from workbench.envs.graph.schedule import Node
from workbench.envs.graph.terms import RewardTerm
from workbench.envs.graph.transform import Compose, Transform
from workbench.envs.graph.view import View
from workbench.envs.specs import Composite, Spec

_KEYS = ("in_keys", "out_keys", "root_keys", "inverse_keys")
_TERM = ("weights", "shaping", "at_episode_end")
# A dead actor is built again, and the call is repeated. An input that kills it each time raises.
_RESTARTS = {"max_restarts": 20, "max_task_retries": 2}


def _declared(name: str) -> Any:
    return property(lambda self: self._describe()[name])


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

    def __init__(
        self,
        make: Callable[[], Transform],
        *,
        options: Mapping[str, Any] | None = None,
        timeout: float = 600.0,
    ) -> None:
        if isinstance(make, Transform) or not callable(make):
            raise TypeError(
                f"RayTransform takes a function that builds the transform, not {make!r}. Write "
                "RayTransform(lambda: ...), so that any model is loaded in the actor."
            )
        self.timeout = as_timeout(timeout)
        options = _RESTARTS | dict(options or {})
        self._actor = actor = Actor(partial(_Served, make), "The transform's actor", options)
        facts = actor.result(actor.submit(_Served.describe, None), max(timeout, START_SECONDS))
        if "weights" in facts:  # The graph adds up the terms that it knows by their class.
            self.__class__ = _RayTerm
        vars(self).update({name: facts[name] for name in _TERM if name in facts})
        self.resources, self._inverse_drifts = [actor, *facts["names"]], facts["drifts"]
        self._facts = {tuple(facts.get("weights", ())): facts}
        self._bound: tuple[Any, Any] | None = None
        self._policy: Any = None
        self.load_state_dict(facts["state"])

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

    def bind(self, env: Any, policy: Any) -> None:
        """The actor is shown the env's prompts, and the policy's tokenizer and settings."""
        if hasattr(policy, "temperature"):
            self._policy = policy
        tokenizer = getattr(getattr(self._policy, "format", None), "tokenizer", None)
        seen = getattr(env, "prompts", None), tokenizer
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_policy": None, "_bound": None}  # A copy is bound anew.

    def __repr__(self) -> str:
        return f"Ray[{self._describe()['name']}]"

    def _describe(self) -> dict[str, Any]:
        weights = getattr(self, "weights", None)  # The graph may rename a term, and so its keys.
        if (names := tuple(weights or ())) not in self._facts:
            call = self._actor.submit(_Served.describe, weights)
            self._facts[names] = self._actor.result(call, self.timeout)
        return self._facts[names]

    def _apply(self, method: str, view: View, *args: Any) -> None:
        for key, value in self._call(method, view, *args).items():
            if value is None:
                del view[key]
            else:
                view[key] = value

    def _call(self, method: str, *args: Any) -> Any:
        own = {name: getattr(self, name) for name in ("_batch_size", *_TERM) if hasattr(self, name)}
        shown = ("temperature", "max_new_tokens", "version")
        policy = {
            name: getattr(self._policy, name) for name in shown if hasattr(self._policy, name)
        }
        message = self.state_dict(), own, policy, method, args
        bound = self._bound is not None and method != "bind"
        answer = self._actor.result(self._actor.submit(_Served.run, bound, *message), self.timeout)
        if answer is None and self._bound is not None:  # The actor is a new one.
            call = self._actor.submit(_Served.run, self._bound, *message)
            answer = self._actor.result(call, self.timeout)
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
            "drifts": inner._inverse_drifts,
            "names": [held for held in Node(inner).resources if isinstance(held, str)],
        }

    def bind(self, prompts: Any, tokenizer: Any) -> None:
        self.policy.format = SimpleNamespace(tokenizer=tokenizer)
        self.transform.bind(SimpleNamespace(prompts=prompts), self.policy)
        self.bound = True

    def run(
        self, binding: Any, state: Any, own: Any, policy: Any, method: str, args: tuple[Any, ...]
    ) -> tuple[Any, Any] | None:
        """The result and the new state; or None, if the caller must send its binding first."""
        if binding is True and not self.bound:
            return None
        inner = self.transform
        vars(inner).update(own)
        vars(self.policy).update(policy)
        inner.load_state_dict(state)
        if isinstance(binding, tuple):
            self.bind(*binding)
        if method == "forward" and type(inner).forward is Transform.forward and inner.out_keys:
            raise TypeError(f"{inner} follows live episodes. Append it to an env instead.")
        if args and isinstance(args[0], View):
            result = Node(inner).call(method, *args)
        else:
            result = getattr(self if method == "bind" else inner, method)(*args)
        return result, inner.state_dict()
