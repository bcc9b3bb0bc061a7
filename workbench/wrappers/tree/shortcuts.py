"""Two savings in a training pass on a CPU, for plain float32 layers.

A layer's gradient is added straight into ``weight.grad``, with no second copy. And where sampling
has already computed a linear layer's output with the same weights, that output is read back.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from workbench._native.tree import PrefixTree
from workbench.wrappers import kernels
from workbench.wrappers.head import gradient
from workbench.wrappers.tree import heap


class Tape:
    """The linear layers' outputs for the first ``capacity`` nodes of the latest sampling tree."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.thread = threading.get_ident()  # Only this thread writes and reads.
        self.stamp: object = None  # Of the model that was sampled.
        self.holders = 0  # The blocks that keep this tape.
        self._stores: dict[str, np.ndarray] = {}
        self._heap = heap.hold()
        self.begin(PrefixTree())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the policy is outside the block that keeps this tape.

    def release(self) -> None:
        """Free the memory now. Views refer to the tape until the garbage collector finds them."""
        self.capacity, self._stores, self._heap = 0, {}, None

    def begin(self, tree: PrefixTree) -> None:
        self._tree, self._span = tree, (0, 0)
        self._written: dict[str, int] = {}

    def record(self, trunk: nn.Module) -> None:
        """Have a view's layers write here."""
        for name, layer in _plain(trunk, nn.Linear):
            layer.__dict__["forward"] = partial(self._record, name, layer.forward)

    def expect(self, tree: PrefixTree, start: int, stop: int) -> None:
        """Say which nodes the next pass is of."""
        if tree is not self._tree:  # An earlier session goes on, so two trees would get mixed.
            self.stamp = None
        self._span = start, stop

    def _record(self, name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self.write(name, (out := forward(x)).numpy())
        return out

    def write(self, name: str, out: np.ndarray) -> None:
        start, stop = self._span
        # A layer that does not see each node once and in order, such as an expert, is left out.
        regular = self._written.get(name, 0) == start and out.shape[:-1] == (1, stop - start)
        self._written[name] = stop if regular else -1
        if regular and start < self.capacity:
            if name not in self._stores:
                self._stores[name] = (
                    torch.from_numpy(out).new_empty(self.capacity, out.shape[-1]).numpy()
                )
            self._stores[name][start:stop] = out[0, : self.capacity - start]

    def replay(
        self, rows: Sequence[Tensor], nodes: Sequence[np.ndarray], audit: bool
    ) -> tuple[Callable[[str, Tensor, nn.Linear], Tensor | None], bool]:
        """A function that gives a layer's output on the tree where ``rows`` have ``nodes``.

        With ``audit``, one row is computed afresh from its first token on, so that its log-probs
        owe nothing to the sampling pass. If it departs from the tape, as it does once a hook or an
        adapter is switched, the tape is dropped. Also returns whether that row was all on the tape.
        """
        known = min(self._span[1], self.capacity)
        found = [self._tree.insert(row.numpy()) for row in rows]
        slots = np.empty(max(own.max() for own in nodes) + 1, np.int64)
        slots[np.concatenate(nodes)] = np.concatenate(found)
        taped = slots < known
        afresh = ~taped
        chosen = max(range(len(rows)), key=lambda i: (found[i][-1] < known, sum(found[i] < known)))
        afresh[nodes[chosen]] |= audit
        fresh, index = torch.from_numpy(np.flatnonzero(afresh)), torch.from_numpy(slots * taped)
        compared = torch.from_numpy(taped[afresh])

        def output(name: str, x: Tensor, layer: nn.Linear) -> Tensor | None:
            if not taped.any() or self._written.get(name) != self._span[1]:
                return None
            out = torch.from_numpy(self._stores[name]).index_select(0, index)
            part = kernels.linear(x[0].index_select(0, fresh), layer.weight, layer.bias)
            drift = out.index_select(0, fresh).sub_(part).norm(dim=-1)
            if (compared & (drift > 1e-3 * part.norm(dim=-1))).any():
                self._written.clear()
                return None
            return out.index_copy_(0, fresh, part).unsqueeze_(0)

        return output, bool(found[chosen][-1] < known)


class Pass:
    """The shortcuts for one batch. ``tape`` is given only if its weights are still the model's."""

    def __init__(self, tape: Tape | None) -> None:
        self._tape, self._audited = tape, False

    def apply(self, trunk: nn.Module, rows: Sequence[Tensor], nodes: Iterable[np.ndarray]) -> None:
        """Set a view up for one micro-batch. Its backward pass then changes ``weight.grad``."""
        replay = None
        if self._tape is not None:
            replay, whole = self._tape.replay(rows, list(nodes), audit=not self._audited)
            self._audited |= whole

        def linear(name: str, layer: nn.Linear, x: Tensor) -> Tensor:
            output = None if replay is None else partial(replay, name, x, layer)
            return _Linear.apply(x, layer.weight, layer.bias, output)

        # A layer that has been given a forward of its own keeps it.
        for name, layer in _plain(trunk, nn.Linear):
            layer.__dict__.setdefault("forward", partial(linear, name, layer))
        for _, layer in _plain(trunk, nn.Embedding):
            if not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse):
                embed = partial(_Embedding.apply, layer.weight, layer.padding_idx)
                layer.__dict__.setdefault("forward", embed)


def can_add_to(weight: Tensor) -> bool:
    """Whether nothing would miss the gradient if autograd never saw it."""
    return (
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == torch.float32
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    )


def _plain(trunk: nn.Module, kind: type) -> Iterator[tuple[str, Any]]:
    for name, layer in trunk.named_modules():
        if type(layer) is kind and can_add_to(cast(Any, layer).weight):
            yield name, layer


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, output: Any) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x if weight.requires_grad else None)
        out = output() if output else None
        # Detached, as autograd forbids changing a view that a custom function returns.
        return (kernels.linear(x, weight, bias) if out is None else out).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (x,), flat, needs = ctx.saved_tensors, grad.flatten(0, -2), ctx.needs_input_grad
        if needs[1]:
            kernels.matmul(flat.T, x.flatten(0, -2), onto=gradient(ctx.weight))
        return (
            kernels.matmul(flat, ctx.weight).unflatten(0, grad.shape[:-1]) if needs[0] else None,
            None,
            flat.sum(0) if needs[2] else None,
            None,
        )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, padding: int | None, ids: Tensor) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids, -1 if padding is None else padding
        return nn.functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        trained = ctx.ids != ctx.padding
        gradient(ctx.weight).index_add_(0, ctx.ids[trained], grad[trained])
        return None, None, None
