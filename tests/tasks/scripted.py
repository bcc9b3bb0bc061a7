"""A policy that says what it is told to, one byte a token."""

from itertools import cycle

import torch

from tests.tiny import STOP, tiny_tokenizer
from workbench.chat.format import ChatFormat
from workbench.chat.policy import ChatPolicy, Sample
from workbench.envs.chat.env import ChatEnv


class Scripted(ChatPolicy):
    """The n-th token of a reply has log-prob -n / 4 and entropy n / 8, counted from 1."""

    def __init__(self, *replies):
        super().__init__(ChatFormat(tiny_tokenizer()), context_length=None, max_new_tokens=10**6)
        self.replies = cycle(replies)
        self.heard = []

    def sample(self, prompts, max_new_tokens):
        self.heard += [(self.format.tokenizer.decode(p), self.temperature) for p in prompts]
        samples = []
        for _ in prompts:
            tokens = torch.tensor([*self.format.tokenizer.encode(next(self.replies)), STOP])
            place = torch.arange(1.0, len(tokens) + 1)
            samples.append(Sample(tokens, -place / 4, "stop", place / 8))
        return samples

    def log_probs(self, tokens, masks, *, temperature=None):
        return [-1.0 * mask for mask in masks]


def play(rows, replies, *transforms, **options):
    """A rollout in which each row gets each of the replies."""
    env = ChatEnv(rows, len(replies), len(rows), shuffle=False, **options)
    for transform in transforms:
        env = env.append_transform(transform)
    return env.rollout(policy=Scripted(*replies))
