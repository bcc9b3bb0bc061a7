"""Small games for the tests."""

import asyncio
import random

import numpy as np
import torch

import workbench as wb
from tests.training.setups import letters


class Dice:
    """Like GEM's and TextArena's games, it seeds and draws from the global generators.

    Each turn earns the share of letters in the reply, and a reply that starts with "!" ends it.
    """

    turns = 3

    def reset(self, seed):
        random.seed(seed)
        np.random.seed(seed)
        self.seed, self.heard, self.closed = seed, [], 0
        return self.roll(), {}

    def roll(self):
        return f"{random.randrange(999)} {np.random.randint(999)} {int(torch.randint(999, ()))}"

    def step(self, reply):
        self.heard.append(reply)
        return self.roll(), letters(reply), reply.startswith("!"), len(self.heard) == self.turns, {}

    def close(self):
        self.closed += 1


class AsyncDice(Dice):
    async def reset(self, seed):
        await asyncio.sleep(0)
        return super().reset(seed)

    async def step(self, reply):
        await asyncio.sleep(0)
        return super().step(reply)

    async def close(self):
        await asyncio.sleep(0)
        super().close()


def watched(kind=Dice, group_size=2, prompts_per_batch=2, **options):
    """An env, and a list of all the games that it makes."""
    games = []

    def make():
        games.append(kind())
        return games[-1]

    make.__name__ = kind.__name__
    return wb.GameEnv(make, group_size, prompts_per_batch, **options), games


def said(batch, role="user"):
    histories = wb.episodes(batch)["history"].full
    return [[m.content for m in history if m.role == role] for history in histories]


def rolls(seed, count):
    """What ``Dice`` shows when nothing else draws from its generators."""
    python, numpy = random.Random(seed), np.random.RandomState(seed)
    own = torch.Generator().manual_seed(seed)
    return [
        f"{python.randrange(999)} {numpy.randint(999)} {int(torch.randint(999, (), generator=own))}"
        for _ in range(count)
    ]


def assert_played_alone(batch):
    """Each episode of ``Dice`` saw its own seed's rolls, and was paid for its own replies."""
    columns = batch["row"], said(batch), said(batch, "assistant"), wb.turn_rewards(batch)
    for row, shown, replies, rewards in zip(*columns, strict=True):
        assert shown == rolls(row["seed"], len(replies))
        assert rewards.tolist() == [letters(reply) for reply in replies]
