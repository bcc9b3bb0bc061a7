"""What each fast path gives to a GRPO step: python -m tests.benchmarks.levers JOB ROUNDS

One step is taken again and again, with the same prompts and replies. Each round switches off each
lever in turn, in a new order, so that a machine's drift falls on all of them alike.
"""

import random
import sys
import time
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

import workbench as wb
from tests.benchmarks.grpo_worker import JOBS, MODEL, coin
from tests.benchmarks.test_grpo import conversations
from workbench.wrappers import head, kernels
from workbench.wrappers.tree import fused, shortcuts, whole_layer

WITHOUT = {
    "nothing": nullcontext(),
    "the large matmul": patch.object(kernels, "WINS_WHEN_LARGE", False),
    "fused layers": patch.object(fused, "serves", lambda _: False),
    "whole layers in decoding": patch.object(whole_layer, "use", lambda *_: None),
    "reading activations back": patch.object(
        shortcuts.Tape, "replay", lambda *_, **__: (None, True)
    ),
    "keeping logits": patch.object(head, "KEPT", 0),
}


def main(name, rounds):
    job = JOBS[name]
    policy = wb.TransformersWrapper.from_pretrained(MODEL, max_new_tokens=job["new_tokens"], seed=0)
    prompts = conversations(name)[: job["prompts"]]
    env = wb.ChatEnv(prompts, job["group"], job["prompts"], shuffle=False)
    trainer = wb.GRPOTrainer(policy, env.append_transform(wb.Reward(coin)), lr=1e-12)

    def step():
        policy.generator.manual_seed(0)
        start = time.perf_counter()
        trainer.step()
        return time.perf_counter() - start

    times, order = {lever: [] for lever in WITHOUT}, random.Random(0)
    with policy.reusing_activations():
        step()
        step()
        for _ in range(int(rounds)):
            for lever in order.sample(list(WITHOUT), len(WITHOUT)):
                with WITHOUT[lever]:
                    times[lever].append(step())
    for lever, own in times.items():
        ratios = [a / b for a, b in zip(own, times["nothing"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"Without {lever}: {median(own):.2f} s, {median(ratios):.2f} times ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
