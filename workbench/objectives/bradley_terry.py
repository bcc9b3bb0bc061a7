"""The loss that fits scores to preferences."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def bradley_terry(chosen: Tensor, rejected: Tensor, center: float = 0.0) -> Tensor:
    """``-log σ(chosen - rejected) + center × (chosen + rejected)²`` for each pair of scores.

    The first term is the surprise at the preference under the model of Bradley and Terry (1952).
    It ignores a shift of all scores, and the second term keeps them around 0.
    """
    if chosen.shape != rejected.shape:
        raise ValueError(f"The scores' shapes differ: {[*chosen.shape]} and {[*rejected.shape]}.")
    return -logsigmoid(chosen - rejected) + center * (chosen + rejected).square()
