"""Compare the kinds of credit on two games, and print the tables of docs/results.md.

python -m tests.benchmarks.games [--games guess cipher] [--seeds 0 1 2 3 4] [--pilot]

The model is small and starts from random weights, so that many seeds can be run on a CPU.
"""

import random
import sys
import time
from statistics import fmean, stdev

import torch
import tyro
from transformers import PhiConfig, PhiForCausalLM

import workbench as wb
from tests.tiny import STOP, tiny_tokenizer

KINDS = ("episode", "turn", "tree")


class Cipher:
    """Six letters come one by one, and each earns 1/6 if it is answered with its own digit."""

    def reset(self, seed):
        self.letters = random.Random(seed).choices("abcdefg", k=6)
        return self.letters[-1], {}

    def step(self, reply):
        right = reply == "3716254"["abcdefg".index(self.letters.pop())]
        return "".join(self.letters[-1:]), right / 6, not self.letters, False, {}


# Each game with its budgets of sampled tokens and CPU seconds, and the best rate of --pilot.
GAMES = {"guess": (wb.GuessNumber, 4000, 10, 1e-2), "cipher": (Cipher, 1500, 3, 1e-2)}


def small_policy(seed):
    """Each hint is one token, and as a pretrained model would, it starts out replying digits."""
    end = "{{ '<|im_end|>' if m.role == 'assistant' }}"
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ m.content }}" + end + "{% endfor %}")
    hints = [f"{side} than {n}." for side in ("Higher", "Lower") for n in range(1, 8)]
    tokenizer.add_tokens(hints + [m["content"] for m in wb.GuessNumber().reset(0)[0]])
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    ids = dict(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=STOP)
    torch.manual_seed(seed)
    model = PhiForCausalLM(PhiConfig(**sizes, **ids)).eval()
    with torch.no_grad():
        # With small embeddings, what the layers add soon drowns the difference between hints.
        model.get_input_embeddings().weight.normal_(std=10)
        model.lm_head.bias[tokenizer.convert_tokens_to_ids(list("1234567"))] = 12
    return wb.TransformersWrapper(model, tokenizer, max_new_tokens=1)


def trainer_for(make_game, lr, credit, seed):
    env = wb.GameEnv(make_game, group_size=4, prompts_per_batch=7, seed=seed, timeout=None)
    # With RLOO, episode credit is unbiased and in units of reward, as the other two kinds are.
    options = dict(credit=credit, lr=lr, warmup=0, entropy=0.02, seed=seed)
    return wb.GRPOTrainer(small_policy(seed), env, "rloo", **options)


def learn(make_game, most_tokens, most_seconds, lr, credit, seed):
    """The reward at half the tokens, at all of them and at the seconds, and the tokens' time."""
    trainer = trainer_for(make_game, lr, credit, seed)
    start, tokens, seconds, rewards = time.process_time(), [0], [0], []
    while tokens[-1] < most_tokens or seconds[-1] < most_seconds:
        row = trainer.step()
        rewards.append(row["reward"])
        tokens.append(tokens[-1] + round(row["response_tokens"] * row["episodes"]))
        seconds.append(time.process_time() - start)
    budgets = (tokens, most_tokens / 2), (tokens, most_tokens), (seconds, most_seconds)
    steps = [sum(each < budget for each in spent) for spent, budget in budgets]
    # One step is noisy, so a figure is the mean of the last fifth of the steps up to it.
    return *(fmean(rewards[step * 4 // 5 : step]) for step in steps), seconds[steps[1]]


def blend(batch):
    """The mean of the three kinds, with which settings are chosen so that none is favoured."""
    episode = wb.credit.by_episode(batch, wb.advantages.leave_one_out)
    kinds = zip(episode, wb.credit.by_turn(batch), wb.credit.by_tree(batch), strict=True)
    return [sum(own) / 3 for own in kinds]


def main(
    games: tuple[str, ...] = tuple(GAMES),
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    pilot: bool = False,
):
    trainer_for(Cipher, 1e-3, blend, 0).step()  # A first step also pays for imports.
    for game in games:
        make_game, tokens, seconds, _ = GAMES[game]
        if pilot:
            for lr in (1e-3, 3e-3, 1e-2):
                print(game, lr, learn(make_game, tokens, seconds, lr, blend, seed=99), flush=True)
            continue
        columns = f"{tokens // 2:,} tokens | {tokens:,} tokens | {seconds} CPU seconds"
        print(f"\n| {game} | {columns} | Seconds for {tokens:,} tokens |\n{'|---' * 5}|")
        runs = []
        for seed in seeds:  # The kinds take turns, so that a change in load reaches them all.
            runs.append([learn(*GAMES[game], kind, seed) for kind in KINDS])
            print(game, seed, runs[-1], file=sys.stderr)
        for kind, own in zip(KINDS, zip(*runs, strict=True), strict=True):
            cells = (f"{fmean(x):.2f} ± {stdev(x):.2f} |" for x in zip(*own, strict=True))
            print(f"| {kind} |", *cells, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
