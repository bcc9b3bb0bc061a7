"""The bias and variance of each kind of credit, on a game whose exact gradient can be worked out.

python -m tests.benchmarks.credit [--batches 150] prints the tables of docs/credit.md.
"""

import gc
import math
import random
import zlib
from functools import cache, partial
from itertools import product

import torch
import tyro

import workbench as wb
from tests.tiny import tiny_tokenizer
from workbench.chat.branching import branched
from workbench.chat.ragged import values
from workbench.runs.metrics import of_episodes

CREDITS = {
    "episode, z-score": wb.credit.by_episode,
    "episode, leave one out": partial(wb.credit.by_episode, estimator=wb.advantages.leave_one_out),
    "turn": wb.credit.by_turn,
    "turn, gamma 0.5": partial(wb.credit.by_turn, gamma=0.5),
    "tree": wb.credit.by_tree,
}
SAMPLERS = {
    "independent": lambda policy: policy,
    "turns": partial(branched, at="turns"),
    "tokens": partial(branched, at="tokens", entropy=0.6),
}
SECRETS = range(4)


def judge(reply, secret):
    """The hint, or None for a win, and the reward. A miss costs more the further off it is."""
    guess = int(reply, 2)
    if guess == secret:
        return None, 1.0
    return "+" if secret > guess else "-", -abs(guess - secret) / 8


class Guessing(wb.ChatEnv):
    """Each group guesses one secret in binary digits. All groups have the same prompt."""

    def __init__(self, secrets, group_size, turns):
        rows = [{"prompt": "?", "secret": secret} for secret in secrets]
        super().__init__(rows, group_size, len(rows), False, user=self.hint, max_turns=turns)

    @staticmethod
    def hint(history, row):
        return judge(history[-1].content, row["secret"])[0]

    def _step(self, td):
        played = zip(wb.replies(td), values(td, "row"), strict=True)
        rewards = [[judge(reply, row["secret"])[1]] for reply, row in played]
        return super()._step(td).set("reward", torch.tensor(rewards))


@cache
def chat_format():
    return wb.ChatFormat(tiny_tokenizer())


class Table(wb.ChatPolicy):
    """Writes binary digits. Its one logit for each context of up to six marks is a weight."""

    device = "cpu"

    def __init__(self, digits):
        super().__init__(chat_format(), context_length=None, max_new_tokens=digits)
        self.ids = {mark: self.format.tokenizer.encode(mark)[0] for mark in "01+-"}
        self.marks = {token: mark for mark, token in self.ids.items()}
        draws = torch.Generator().manual_seed(0)
        self.logits = torch.randn(1024, generator=draws, dtype=torch.float64).requires_grad_()
        self.flip = lambda chance: random.random() < chance

    def slot(self, said):
        return zlib.crc32(said[-6:].encode()) % len(self.logits)

    def said(self, tokens):
        return "".join(self.marks.get(token, "") for token in tokens.tolist())

    def sample(self, prompts, max_new_tokens):
        samples, chances = [], self.logits.sigmoid().tolist()
        for prompt, limit in zip(prompts, max_new_tokens, strict=True):
            said, drawn = self.said(prompt), []
            for _ in range(limit):
                p = chances[self.slot(said)]
                said += "1" if (one := self.flip(p)) else "0"
                entropy = -p * math.log(p) - (1 - p) * math.log(1 - p)
                drawn.append((self.ids[said[-1]], math.log(p if one else 1 - p), entropy))
            tokens, log_probs, entropies = map(torch.tensor, zip(*drawn, strict=True))
            samples.append(wb.Sample(tokens, log_probs, "length", entropies))
        return samples

    def log_probs(self, tokens, masks, *, temperature=None):
        slots = []
        for row, mask in zip(tokens, masks, strict=True):
            marks = [self.marks.get(token, "") for token in row.tolist()]
            slots += [self.slot("".join(marks[:at])) for at in mask.nonzero()[:, 0].tolist()]
        mask = torch.cat(masks)
        signs = (torch.cat(tokens)[mask] == self.ids["1"]) * 2 - 1
        scores = torch.nn.functional.logsigmoid(self.logits[slots] * signs)
        return scores.new_zeros(len(mask)).masked_scatter(mask, scores).split([*map(len, masks)])


def exact(policy, secrets, turns):
    """The mean return and its gradient, from a sum over all plays that uses no env or loss."""
    chances = policy.logits.sigmoid()

    def value(secrets, said, reply, left):
        """The sum of the returns to come, over the secrets that fit the hints so far."""
        if len(reply) < policy.max_new_tokens:
            p = chances[policy.slot(said)]
            zero, one = (value(secrets, said + digit, reply + digit, left) for digit in "01")
            return (1 - p) * zero + p * one
        total = sum(judge(reply, secret)[1] for secret in secrets)
        for hint in "+-" if left > 1 else "":
            if fitting := [secret for secret in secrets if judge(reply, secret)[0] == hint]:
                total = total + value(fitting, said + hint, "", left - 1)
        return total

    mean = value(secrets, "", "", turns) / len(secrets)
    return mean.item(), torch.autograd.grad(mean, policy.logits)[0]


def estimate(policy, batch, credit, aggregation=wb.aggregations.by_constant):
    """The direction in which the product's own loss moves the weights."""
    policy.logits.grad = torch.zeros_like(policy.logits)
    wb.GRPOLoss(policy, wb.Objective(aggregation=aggregation)).backward(batch, credit(batch))
    return -policy.logits.grad


def every_rollout(policy, env, sampler):
    """Every rollout that the real env and sampler can give, with its probability."""
    waiting = [[]]
    while waiting:
        script, path, chances = waiting.pop(), [], []

        def flip(chance, script=script, path=path, chances=chances):
            if len(path) >= len(script):
                waiting.append([*path, True])
            path.append(len(path) < len(script) and script[len(path)])
            chances.append(chance if path[-1] else 1 - chance)
            return path[-1]

        policy.flip = flip
        batch = wb.episodes(env.rollout(policy=sampler(policy)))
        yield math.prod(chances), batch.exclude("history", "text", "offsets", "row", "response")


def every_batch(policy, sizes, turns, sampler):
    """Every batch with a group of ``sizes[secret]`` for each secret, with its probability."""
    groups = [
        [
            (chance, batch.set("group", torch.full((size,), secret)))
            for chance, batch in every_rollout(policy, Guessing([secret], size, turns), sampler)
        ]
        for secret, size in sizes.items()
    ]
    for parts in product(*groups):
        chances, batches = zip(*parts, strict=True)
        yield math.prod(chances), torch.cat(batches)


def expected(policy, batches, credit, **options):
    return sum(chance * estimate(policy, batch, credit, **options) for chance, batch in batches)


def error(gradient, true):
    return float((gradient - true).norm() / true.norm())


def print_bias():
    columns = []
    for name, sampler in SAMPLERS.items():
        digits, turns = (2, 1) if name == "tokens" else (1, 2)
        policy = Table(digits)
        batches = list(every_batch(policy, {1: 3, 2: 2}, turns, sampler))
        columns.append((policy, batches, exact(policy, [1, 1, 1, 2, 2], turns)[1]))
        print(f"{name}: {len(batches)} batches")
    print("| Credit |", *(f"{name} |" for name in SAMPLERS))
    rows = {name: (credit, {}) for name, credit in CREDITS.items()}
    for aggregation in (wb.aggregations.by_sequence, wb.aggregations.by_token):
        rows[f"tree, {aggregation.__name__}"] = wb.credit.by_tree, {"aggregation": aggregation}
    for name, (credit, options) in rows.items():
        print(f"| {name} |", end=" ")
        for policy, batches, true in columns:
            mean = expected(policy, batches, credit, **options)
            turned = error(mean * true.norm() / mean.norm(), true)
            print(f"{error(mean, true):.2g} ({turned:.2g}) |", end=" ")
        print(flush=True)


def noise(estimates, true):
    """Each credit's variance over ``[batches, credits, weights]``, as a multiple of ``|true|²``.

    A longer gradient is no noisier for its length, so an estimator that may be biased is first
    scaled to go as far along the true gradient as turn credit does on the same batches.
    """
    along = estimates.mean(0) @ true
    scales = along / along[list(CREDITS).index("turn")]
    scales[list(CREDITS).index("tree")] = 1
    return estimates.var(0).sum(-1) / (scales * true.norm()) ** 2


def print_variance(policy, batches):
    mean, true = exact(policy, SECRETS, turns=3)
    print(f"\nMean return {mean:.2f}\n| Sampler | Tokens |", *(f"{name} |" for name in CREDITS))
    env = Guessing(SECRETS, 8, turns=3)
    for name, sampler in SAMPLERS.items():
        estimates, tokens = [], 0
        for _ in range(batches):
            batch = wb.episodes(env.rollout(policy=sampler(policy)))
            row = of_episodes(batch)
            tokens += row.get("sampled_tokens", row["response_tokens"] * len(batch)) / batches
            estimates.append(torch.stack([estimate(policy, batch, c) for c in CREDITS.values()]))
        estimates = torch.stack(estimates)
        again = [noise(estimates[torch.randint(batches, (batches,))], true) for _ in range(200)]
        cells = zip(noise(estimates, true), torch.stack(again).std(0), strict=True)
        shown = (f"{value * tokens:.0f} ± {spread * tokens:.0f} |" for value, spread in cells)
        print(f"| {name} | {tokens:.0f} |", *shown, flush=True)


def main(batches: int = 150):
    random.seed(0)
    torch.manual_seed(0)
    gc.freeze()  # Scanning the imports' objects would take much of the time.
    print_bias()
    policy = Table(digits=2)
    print_variance(policy, batches)
    while (found := exact(policy, SECRETS, turns=3))[0] < 0.7:
        policy.logits.data += 0.2 * found[1] / found[1].norm()
    print_variance(policy, batches)


if __name__ == "__main__":
    tyro.cli(main)
