"""Small programs in the released API. A release records their results, and tests repeat them.

The recordings depend on every value here, so add new programs and leave these as they are.
"""

import json
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_tokenizer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.txt"))
ROWS = [{"prompt": f"question {i}", "answer": str(i)} for i in range(7)]
HELD_OUT = [{"prompt": f"held out {i}", "answer": str(i)} for i in range(3)]
STEPS = 3


def recorded(file):
    """Test parameters: the folder, the name and the record of each entry of each release's file."""
    return [
        pytest.param(folder, name, record, id=f"{folder.name}-{name}")
        for folder in RELEASES
        for name, record in json.loads((folder / file).read_text("utf-8")).items()
    ]


def uniform(shape, generator):
    """Numbers from -1 to 1. Unlike normal ones, they are the same to the last bit on every CPU."""
    return torch.rand(shape, generator=generator) * 2 - 1


def make_policy(lora=None, small=False, jitter=0.0, stop_ids=(), **options):
    """A tiny Llama. ``jitter`` moves each weight by up to that share of its size."""
    sizes = dict(hidden_size=4, intermediate_size=4, num_hidden_layers=1, head_dim=4)
    model, generator = tiny_model(**sizes if small else {}), torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        values = uniform(weight.shape, generator) / 4 + (weight.ndim == 1)
        weight.data = values * (1 + jitter * uniform(weight.shape, generator))
    options = dict(max_new_tokens=3, temperature=0.8, seed=0) | options
    if lora is None:
        tokenizer = tiny_tokenizer()
        format = wb.ChatFormat(tokenizer, stop_ids=stop_ids) if stop_ids else tokenizer
        return wb.TransformersWrapper(model, format, **options)
    with TemporaryDirectory() as folder, chdir(folder):  # A run records the model's path.
        model.save_pretrained("base")
        tiny_tokenizer().save_pretrained("base")
        return wb.TransformersWrapper.from_pretrained("base", device="cpu", lora=lora, **options)


def letters(response):
    return sum(c.isascii() and c.isalpha() for c in response) / 3


def correct(response):
    return float(letters(response) > 0)


def ask_again(history):
    """A user who ends some conversations sooner than others."""
    return None if correct(history[-1].content) else "Use letters."


def make_env(**options):
    env = wb.ChatEnv(ROWS, **dict(group_size=4, prompts_per_batch=2) | options)
    return env.append_transform(wb.Reward(letters)).append_transform(wb.Reward(correct, weight=0))


def make_trainer(objective="grpo", policy=None, env=None, **options):
    options = dict(lr=2e-3, warmup=2) | options
    return wb.GRPOTrainer(policy or make_policy(), env or make_env(), objective, **options)


# Each takes a function that makes a policy, and returns arguments for `make_trainer`.
RUNS = {
    "plain": lambda make: dict(policy=make()),
    "kl_and_replay": lambda make: dict(policy=make(), kl=0.1, passes=2, minibatches=2, max_age=1),
    "early_stops": lambda make: dict(policy=make(max_new_tokens=5, stop_ids=[1, *range(200, 258)])),
    "dapo": lambda make: dict(policy=make(max_new_tokens=2), objective="dapo"),
    "lora": lambda make: dict(policy=make(lora=2), kl=0.1, entropy=0.01),
    "sampler": lambda make: dict(policy=make(), sampler=make(), importance_cap=2.0),
    "many_turns": lambda make: dict(policy=make(), env=make_env(user=ask_again, max_turns=3)),
    "evaluation": lambda make: dict(
        policy=make(), eval_prompts=HELD_OUT, eval_every=2, schedule="cosine", decay_steps=4
    ),
}


def seeded_trainer(name, seed, jitter=0.0, **options):
    arguments = RUNS[name](lambda **own: make_policy(jitter=jitter, **own))
    return make_trainer(**arguments | options, seed=seed)


def sampled_tokens(batch):
    rows = ((row["tokens", "full"], row["masks", "full"]) for row in batch)
    return " | ".join(" ".join(map(str, tokens[mask].tolist())) for tokens, mask in rows)


def outcome(trainer, steps=STEPS):
    """Train, and return the new steps' tokens and metrics, and how the weights moved.

    A tensor's movement is its length and its product with a fixed random tensor, in units of the
    learning rate for each element. One element that moves the other way changes the product.
    """
    weights = {n: w for n, w in sorted(trainer.policy.model.named_parameters()) if w.requires_grad}
    before, done = {n: w.detach().clone() for n, w in weights.items()}, len(trainer.run.metrics)
    run = trainer.train(steps, progress=False)
    moved, generator = {}, torch.Generator().manual_seed(1)
    for name, weight in weights.items():
        change = (weight.detach() - before[name]).double() / run.config["lr"]
        figures = change.norm(), (change * uniform(change.shape, generator)).sum()
        moved[name] = [float(figure) / change.numel() ** 0.5 for figure in figures]
    rows = run.metrics[done:]
    return {
        "tokens": [sampled_tokens(run.rollout(row["step"])) for row in rows],
        "metrics": [{k: v for k, v in row.items() if not k.startswith("seconds")} for row in rows],
        "summary": [run.summary["before"], run.summary["after"]],
        "moved": moved,
    }


def assert_same(now, then, tolerance=1e-4, place=""):
    """All that ``then`` holds is in ``now``, with floats as near as rounding leaves them."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), f"{place} lost {then.keys() - now.keys()}"
        for key, value in then.items():
            assert_same(now[key], value, tolerance, f"{place}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), f"{place} was {then}, and is {now}"
        for index, value in enumerate(then):
            assert_same(now[index], value, tolerance, f"{place}/{index}")
    else:
        near = pytest.approx(then, tolerance, tolerance) if isinstance(then, float) else then
        assert now == near, f"{place} was {then!r}, and is {now!r}"


def assert_same_outcome(now, then):
    assert_same(now, {key: then[key] for key in ("tokens", "summary")})
    # The warm-up's rates are far below the tolerance of the other metrics.
    assert_same(*([row["lr"] for row in each["metrics"]] for each in (now, then)), 1e-9, "lr")
    assert_same(now["metrics"], then["metrics"], place="metrics")
    # Adam divides a gradient by its own size, so rounding shows more where one is nearly zero.
    assert_same(now["moved"], then["moved"], 2e-3, "moved")
