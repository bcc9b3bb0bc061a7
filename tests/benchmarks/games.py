"""Compare the kinds of credit on two games, and print the tables of docs/results.md.

python -m tests.benchmarks.games [--games guess cipher] [--seeds 0 1 2 3 4]

The model is small and starts from random weights, so that many seeds can be run on a CPU.
"""

import random
import time
from statistics import fmean, median

import torch
import tyro
from transformers import PhiConfig, PhiForCausalLM

import workbench as wb
from tests.tiny import STOP, tiny_tokenizer


class Cipher:
    """Six letters come one by one, and each earns 1/6 if it is answered with its own digit."""

    def reset(self, seed):
        self.letters = random.Random(seed).choices("abcdefg", k=6)
        return self.letters[-1], {}

    def step(self, reply):
        right = reply == "3716254"["abcdefg".index(self.letters.pop())]
        return "".join(self.letters[-1:]), right / 6, not self.letters, False, {}


# The game, the most steps, and the mean reward over five steps that counts as having learned it.
GAMES = {"guess": (wb.GuessNumber, 100, 0.7), "cipher": (Cipher, 60, 0.7)}


def small_policy(seed):
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    tokenizer.add_tokens(["Higher than ", "Lower than ", "Pick a number from 1 to 9."])
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    torch.manual_seed(seed)
    ids = dict(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=STOP)
    model = PhiForCausalLM(PhiConfig(**sizes, **ids, initializer_range=0.1)).eval()
    with torch.no_grad():  # As a pretrained model would, it starts out replying with digits.
        model.lm_head.weight.mul_(0.1)
        model.lm_head.bias[tokenizer.convert_tokens_to_ids(list("1234567"))] = 12
    return wb.TransformersWrapper(model, tokenizer, max_new_tokens=1)


def learn(game, credit, seed, lr):
    """The sampled tokens and CPU seconds that the goal took, or infinity."""
    make, steps, goal = GAMES[game]
    env = wb.GameEnv(make, group_size=8, prompts_per_batch=7, seed=seed)
    # Dr. GRPO leaves episode credit in units of reward, as the other two kinds are.
    options = dict(credit=credit, lr=lr, warmup=4, entropy=0.05, entropy_steps=steps, seed=seed)
    trainer = wb.GRPOTrainer(small_policy(seed), env, "dr_grpo", **options)
    start, rewards, tokens = time.process_time(), [], 0
    while len(rewards) < steps:
        row = trainer.step()
        rewards.append(row["reward"])
        tokens += round(row["response_tokens"] * row["episodes"])
        if len(rewards) >= 5 and fmean(rewards[-5:]) >= goal:
            return tokens, time.process_time() - start, rewards
    return torch.inf, torch.inf, rewards


def main(
    games: tuple[str, ...] = tuple(GAMES),
    credits: tuple[str, ...] = ("episode", "turn", "tree"),
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    lr: float = 2e-3,
):
    print("| Game | Credit | Sampled tokens | CPU seconds |\n|---|---|---|---|")
    for game in games:
        for credit in credits:
            tokens, seconds, r = zip(
                *(learn(game, credit, seed, lr) for seed in seeds), strict=True
            )
            print(
                [round(fmean(r[0][i : i + 5]), 2) for i in range(0, len(r[0]), 5)],
                time.process_time(),
            )
            cells = (
                f"{median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in (tokens, seconds)
            )
            print(f"| {game} | {credit} |", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
