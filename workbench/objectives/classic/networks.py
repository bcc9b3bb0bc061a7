"""The networks that the objectives share: an MLP and an ensemble of critics."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class MLP(nn.Module):
    """A multi-layer perceptron that joins its inputs, so it serves as ``V(s)`` or ``Q(s, a)``.

    Args:
        inputs: The size of the last dimension of all inputs together.
        outputs: The size of the output, which has no activation.
        hidden: The width of each hidden layer.
        activation: Makes the activation that follows a hidden layer.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in pairwise((inputs, *hidden, outputs)):
            layers += [nn.Linear(before, after), activation()]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))


def scalar(values: Tensor) -> Tensor:
    """A critic's ``[*batch, 1]`` output as ``[*batch]``."""
    if values.shape[-1:] != (1,):
        raise ValueError(
            f"A critic must return [*batch, 1], not {list(values.shape)}. Give it one output."
        )
    return values.squeeze(-1)


class Ensemble(nn.Module):
    """Critics ``Q(observation, action) -> [*batch, 1]``, called as one: ``[critics, *batch]``."""

    def __init__(self, critics: Iterable[nn.Module]) -> None:
        super().__init__()
        if isinstance(critics, nn.Module) and not isinstance(critics, nn.ModuleList):
            raise TypeError(f"Pass a list of critics, not one {type(critics).__name__}.")
        self.members = nn.ModuleList(critics)
        if not self.members or len(set(self.members)) < len(self.members):
            raise ValueError(
                f"Critics must be one or more separate networks, but {len(set(self.members))} of "
                f"the {len(self.members)} given are. Write [make_critic() for _ in range(n)]."
            )

    def forward(self, observation: Tensor, action: Tensor, only: Tensor | None = None) -> Tensor:
        """Every member's values, or those of the members with the indices ``only``."""
        if only is not None and torch.compiler.is_compiling():
            # A graph cannot pick modules by the value of a tensor, so it runs them all.
            return self.forward(observation, action)[only]
        members = self.members if only is None else [self.members[i] for i in only.tolist()]
        return scalar(torch.stack([member(observation, action) for member in members]))


def frozen_call(network: nn.Module, *inputs: Tensor) -> Tensor:
    """Call a network so that gradients pass through to its inputs, but not to its weights."""
    if torch.compiler.is_compiling():
        detached = {name: weight.detach() for name, weight in network.named_parameters()}
        return torch.func.functional_call(network, detached, inputs)
    # Outside a graph, functional_call costs more than a small network does.
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad = False
        return network(*inputs)
    finally:
        for weight in weights:
            weight.requires_grad = True
