"""Keeping a policy's sizes within the device's memory."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import torch

from workbench._base.devices import free_memory, is_out_of_memory
from workbench.distributed import ranks
from workbench.wrappers.memory import Needs, Plan
from workbench.wrappers.probe import Route

T = TypeVar("T")

_is_retrying = ContextVar("is_retrying", default=False)


class Retrying(ABC):
    """A model whose sizes shrink when memory runs out."""

    token_budget: int
    cache_tokens: int = 0  # For one that samples nothing.
    gradient_checkpointing: bool

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    def within_memory(self, work: Callable[[], T], *, sampling: bool = False) -> T:
        """Call ``work``, and call it again with smaller passes each time that memory runs out."""
        # A teacher runs beside its student's activations, so it is the student that must give way.
        if not self._may_retry() or (_is_retrying.get() and not sampling):
            return work()
        first, outer = None, _is_retrying.set(True)
        try:
            while True:
                try:
                    return work()
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    self._drop_caches()
                    first = first or self._plan()
                    if (less := self._plan().with_less(sampling)) is None:
                        self._adopt(first)  # Smaller sizes did not help, and would only be slow.
                        raise MemoryError(
                            f"{self.device} ran out of memory with one row in each pass. Use "
                            "shorter prompts, a lower max_new_tokens, LoRA or a smaller model, or "
                            "end other programs on it."
                        ) from error
                gc.collect()  # Outside the handler, as the error's traceback holds the activations.
                self._adopt(less)
        finally:
            _is_retrying.reset(outer)

    @abstractmethod
    def _may_retry(self) -> bool: ...

    def _drop_caches(self) -> None:  # noqa: B027
        """Free what a failed attempt has left behind."""

    def _plan(self) -> Plan:
        sizes = self.token_budget, self.cache_tokens, self.gradient_checkpointing
        return Plan(*sizes, self.device, free_memory(self.device))

    def _adopt(self, plan: Plan) -> None:
        self.token_budget, self.cache_tokens = plan.token_budget, plan.cache_tokens
        self.gradient_checkpointing = plan.gradient_checkpointing


class Planned(Retrying):
    """The part of ``TransformersWrapper`` that chooses its sizes."""

    model: Any
    route: Route
    autocast: torch.dtype | None
    _planned_budget: int | None  # If token_budget differs from this, the user has chosen it.

    def plan_memory(self) -> Plan:
        """What a step will take. Unless a budget was given, the sizes shrink until it fits."""
        plan = self._plan()
        if ranks.count() > 1:  # Ranks must agree on their sizes, whatever each has free.
            return plan
        plan = replace(plan, needs=Needs.of(self.model, self.autocast, self.route.path == "padded"))
        if self.token_budget == self._planned_budget:
            self._adopt(plan := plan.fitted())
            self._planned_budget = plan.token_budget
        return plan
