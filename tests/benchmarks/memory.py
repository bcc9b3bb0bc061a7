"""The memory plan beside the process's peak, over GRPO steps that fill the token budget on a CPU.

python -m tests.benchmarks.memory [--lora 16]
"""

import random

import tyro

import workbench as wb
from tests.benchmarks.grpo_worker import MODEL, peak_mb


def main(model: str = MODEL, lora: int | None = None):
    policy = wb.TransformersWrapper.from_pretrained(model, lora=lora, max_new_tokens=4, seed=0)
    print(policy.plan_memory())
    draw = random.Random(0)
    prompts = [" ".join(draw.choices("abcdefg", k=policy.token_budget // 4 - 24)) for _ in range(8)]
    env = wb.ChatEnv(prompts, group_size=2).append_transform(wb.Reward(lambda: draw.random()))
    wb.GRPOTrainer(policy, env).train(2, progress=False)
    print(f"The peak was {peak_mb() / 1024:.1f} GiB.")


if __name__ == "__main__":
    tyro.cli(main)
