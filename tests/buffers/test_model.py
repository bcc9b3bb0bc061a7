"""Drives every storage and sampler with random calls, beside a buffer made of a list."""

import random

import pytest
import torch

from tests.buffers.helpers import SAMPLERS, STORAGES, filled, items, numbers


class Model:
    def __init__(self, capacity):
        self.capacity, self.slots, self.priorities = capacity, {}, {}
        self.written, self.largest = 0, 0.0

    def add(self):
        slot = self.written % self.capacity
        self.slots[slot], self.priorities[slot] = self.written, self.largest or 1.0
        self.written += 1
        return slot

    def can_draw(self, kind):
        """The runs of items that a sampler may return."""
        held = set(self.slots.values())
        if kind == "slices":
            return [[n, n + 1] for n in held if n + 1 in held and n % 5 != 4]
        if kind == "groups":
            firsts = [n for n in held if n % 3 == 0 and n // 7 >= max(held) // 7 - 1]
            return [list(range(n, min(n + 3, self.written))) for n in firsts]
        if kind == "prioritized" and any(self.priorities.values()):
            return [[n] for slot, n in self.slots.items() if self.priorities[slot] > 0]
        return [[n] for n in held]


def check_sample(buffer, model, kind):
    allowed = {run[0]: run for run in model.can_draw(kind)}
    if not allowed:
        with pytest.raises((IndexError, ValueError), match=r"empty|in a row|whole group"):
            buffer.sample()
        return
    batch, info = buffer.sample(return_info=True)
    drawn, slots = numbers(batch), info["index"].tolist()
    assert drawn == [model.slots[slot] for slot in slots]
    if kind in ("passes", "groups"):
        assert 0 < len(set(drawn)) == len(drawn) <= 6
        assert sorted(n for batch in buffer for n in numbers(batch)) == sorted(
            n for run in allowed.values() for n in run
        )
    else:
        assert len(drawn) == 6
    while drawn:
        run = allowed[drawn[0]]
        assert drawn[: len(run)] == run
        del drawn[: len(run)]
    if kind == "prioritized":
        least = min((p for p in model.priorities.values() if p), default=None)
        weights = [(least / model.priorities[slot]) ** 0.5 if least else 1 for slot in slots]
        assert batch["priority_weight"].tolist() == pytest.approx(weights)


@pytest.mark.parametrize("capacity", [2, 13])
@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_buffer_behaves_like_the_model(storage, kind, capacity, tmp_path):
    rng = random.Random(f"{storage.__name__} {kind} {capacity}")
    buffer, model = filled(0, capacity, storage, SAMPLERS[kind](), 6), Model(capacity)
    calls = ["add", "extend", "list", "prioritize", "refuse", "reload", "clear"]
    for call in rng.choices(calls, [6, 6, 3, 6, 2, 2, 0.5], k=40):
        count = rng.choice([1, 2, 3, 5, capacity, 2 * capacity + 1])
        batch = items(model.written, model.written + count)
        if call == "add":
            assert buffer.add(batch[0]) == model.add()
        elif call in ("extend", "list"):
            slots = buffer.extend(batch if call == "extend" else list(batch.unbind(0)))
            assert slots.tolist() == [model.add() for _ in range(count)]
        elif call == "prioritize" and kind == "prioritized" and model.slots:
            slots = rng.choices(list(model.slots), k=count)
            priorities = rng.choices([0.0, 0.0, 0.25, 3.0, 1024.0], k=count)
            buffer.update_priority(torch.tensor(slots), torch.tensor(priorities))
            model.priorities.update(zip(slots, priorities, strict=True))
            model.largest = max(model.largest, *priorities)
        elif call == "refuse" and model.slots:
            with pytest.raises(ValueError, match="float64"):
                buffer.extend(batch.set(("next", "x"), batch["next", "x"].double()))
        elif call == "reload":
            buffer.save(tmp_path)
            buffer = filled(0, capacity, storage, SAMPLERS[kind](), 6).load(tmp_path)
        elif call == "clear":
            buffer.clear()
            model = Model(capacity)

        assert (len(buffer), buffer.cursor) == (len(model.slots), model.written % capacity)
        if model.slots:
            assert numbers(buffer[:]) == [model.slots[slot] for slot in range(len(buffer))]
        check_sample(buffer, model, kind)
