"""Items whose every leaf follows from their number, so that a mixed-up row shows."""

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import workbench as wb


def torch_path(capacity):
    """The code that a storage on a GPU runs, here on the CPU."""
    storage = wb.LazyTensorStorage(capacity)
    storage._native = False
    return storage


STORAGES = [
    wb.ListStorage,
    wb.LazyTensorStorage,
    wb.LazyMemmapStorage,
    wb.RaggedTokenStorage,
    torch_path,
]
SAMPLERS = {
    "random": wb.RandomSampler,
    "passes": wb.SamplerWithoutReplacement,
    "prioritized": lambda: wb.PrioritizedSampler(alpha=0.5, beta=1.0, eps=0.0),
    "slices": lambda: wb.SliceSampler(2),
    "groups": lambda: wb.GroupSampler(max_age=1),
}


def column(values):
    return NonTensorStack(*(NonTensorData(data=value) for value in values))


def tokens_of(number):
    return torch.arange(number % 6) + number


def items(start, stop):
    """Episodes of 5 steps, groups of 3, and a new policy version every 7 items."""
    n = torch.arange(start, stop)
    return TensorDict(
        {
            "n": n,
            "next": {"x": n[:, None] + torch.tensor([0.25, 0.5]), "done": (n % 5 == 4)[:, None]},
            "group": n // 3,
            "policy_version": n // 7,
            "text": column(f"item {i}" for i in range(start, stop)),
            "tokens": column(tokens_of(i) for i in range(start, stop)),
        },
        [len(n)],
    )


def numbers(batch):
    """The numbers of a batch's items, after checking that each is whole."""
    found = batch["n"].tolist()
    assert batch["next", "x"].tolist() == [[n + 0.25, n + 0.5] for n in found]
    assert batch["next", "done"].tolist() == [[n % 5 == 4] for n in found]
    assert list(batch["text"]) == [f"item {n}" for n in found]
    assert [t.tolist() for t in batch["tokens"]] == [tokens_of(n).tolist() for n in found]
    return found


def filled(count, capacity=10, storage=wb.LazyTensorStorage, sampler=None, batch_size=4, seed=0):
    buffer = wb.ReplayBuffer(storage(capacity), sampler, batch_size, seed=seed)
    if count:
        buffer.extend(items(0, count))
    return buffer
