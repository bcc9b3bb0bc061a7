"""Train on tasks that others wrote, with the command line's defaults. See docs/outside-tasks.md.

    python tests/benchmarks/outside.py screen [TASK ...]   # sample a few groups, without training
    python tests/benchmarks/outside.py train TASK ...      # `workbench train`, with a held-out set
    python tests/benchmarks/outside.py race workbench trl  # the same small job in each trainer
    python tests/benchmarks/outside.py report              # the tables and the picture

The task banking77 needs --banking77 FOLDER, with that data set's train.csv and test.csv.
"""

import argparse
import csv
import json
import random
import shlex
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch
from matplotlib.ticker import PercentFormatter

import workbench as wb
from workbench.cli.main import main as workbench
from workbench.cli.options import DEFAULT_MODEL, Columns, show_examples
from workbench.tasks.correct import AnswerCheck, best_constant
from workbench.training.statistics import paired_interval
from workbench.views.curves import INK, PALETTE, Plot, panel

# Each reasoning-gym task, with the generator's settings that make it short and easy.
GYM = {
    "needle_haystack": dict(min_num_statements=3, max_num_statements=5),
    "family_relationships": dict(min_family_size=4, max_family_size=4),
    "number_format": dict(max_num_candidates=2, min_n=10, max_n=100),
    "chain_sum": dict(max_terms=2, max_digits=2),
    "products": dict(max_digits=2),
    "leg_counting": dict(min_animals=1, max_animals=1, max_instances=10),
    "gcd": dict(max_value=50),
    "lcm": dict(max_value=30),
    "simple_equations": dict(max_terms=2, max_value=10),
    "aiw": dict(task_type_weights=[0.5, 0.5, 0.0]),
    "syllogism": dict(invalid_ratio=0.5),
    "word_sequence_reversal": dict(min_words=2, max_words=2),
}
INTENTS = [
    *("age_limit", "card_arrival", "change_pin"),
    *("exchange_rate", "request_refund", "terminate_account"),
]
TOPICS = f"Name the topic of each message: {', '.join(INTENTS)}."
EXAMPLES, HELD_OUT = 2, 200
SPLITS = ("train", "test", "examples")
# The comparison with TRL, which is small enough for TRL to finish on one thread.
RACE = dict(task="word_sequence_reversal", steps=16, prompts=4, group=4, tokens=8)
RACE_SETTINGS = dict(lr=1e-5, warmup=2)


def folded(text):
    return " ".join(text.casefold().split())


def generate(name):
    return wb.reasoning_gym(name, 1024 + EXAMPLES, HELD_OUT, system=None, **GYM[name])


def write_gym(name, folder):
    """The first two training rows are the solved examples."""
    task = generate(name)
    train, test = (
        [{"messages": row["messages"], "answer": row["answer"]} for row in rows]
        for rows in (task.train, task.held_out)
    )
    tested = {folded(row["messages"][0]["content"]) for row in test}
    train = [row for row in train if folded(row["messages"][0]["content"]) not in tested]
    paths = [folder / f"{split}.jsonl" for split in SPLITS]
    for path, rows in zip(paths, (train[EXAMPLES:], test, train[:EXAMPLES]), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths


def write_banking(source, folder):
    """The data set's own files, less the other intents. Each intent's first row is an example."""
    if source is None:
        raise SystemExit("banking77 needs --banking77 FOLDER, with train.csv and test.csv.")
    tables = []
    for name in ("train.csv", "test.csv"):
        with open(source / name, newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        tables.append([row for row in rows if row[1] in INTENTS])
    train, test = tables
    tested = {folded(text) for text, _ in test}
    train = [row for row in train if folded(row[0]) not in tested]
    examples = [next(row for row in train if row[1] == intent) for intent in INTENTS]
    train = [row for row in train if row not in examples]
    paths = [folder / f"{split}.csv" for split in SPLITS]
    for path, rows in zip(paths, (train, test, examples), strict=True):
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])
    return paths


def write(name, options):
    """The task's training file, its held-out file and its examples."""
    (folder := options.out / "data" / name).mkdir(parents=True, exist_ok=True)
    if name == "banking77":
        return write_banking(options.banking77, folder)
    return write_gym(name, folder)


def wording(name):
    """The task's prompt template and system message. A generated question needs neither."""
    return ("Message: {text}\nTopic:", TOPICS) if name == "banking77" else (None, None)


def save(options, name, figures):
    (options.out / f"{name}.json").write_text(json.dumps(figures))


def screen(options):
    """Eight samples for each of 16 training prompts, cut off at 16 tokens."""
    policy = load(max_new_tokens=16)
    for name in options.names or [*GYM, "banking77"]:
        train, _, examples = write(name, options)
        template, system = wording(name)
        rows = Columns(prompt_template=template).load(train, examples=examples)
        env = wb.ChatEnv(rows, system=system).append_transform(wb.AnswerReward())
        found = wb.evaluate(policy, env, random.Random(0).sample(rows, 16), samples=8, warn=False)
        replies = [reply for group in found.replies for reply in group]
        long = fmean(len(policy.tokenizer.encode(reply)) >= 15 for reply in replies)
        spread = int((found.correct.std(1) > 0).sum())
        figures = {"right": found.accuracy, "spread": spread, "long": long}
        save(options, f"screen-{name}", figures)
        print(name, figures, found.prompts[0]["answer"], found.replies[0], flush=True)


def train(options):
    for name in options.names:
        data, held_out, examples = write(name, options)
        label = f"train-{name}-{options.steps:03}-{options.seed}"
        command = ["train", data, "--eval", held_out, "--examples", examples]
        command += ["--steps", options.steps]
        command += ["--max-new-tokens", options.max_new_tokens] * bool(options.max_new_tokens)
        template, system = wording(name)
        command += ["--prompt-template", template, "--system", system] * bool(template)
        command += ["--seed", options.seed] * bool(options.seed)
        command = [*map(str, command), "--out", str(options.out / label)]
        print("workbench", shlex.join(command), flush=True)
        evaluations = []

        def keeping(*args, kept=evaluations, **kwargs):  # A run stores only its first replies.
            kept.append(wb.evaluate(*args, **kwargs))
            return kept[-1]

        start = time.process_time()
        with mock.patch("workbench.training.trainer.evaluate", keeping):
            assert workbench(command) == 0
        figures = {"task": name, "seed": options.seed, "seconds": time.process_time() - start}
        figures["answers"] = [row["answer"] for row in evaluations[0].prompts]
        for when, found in zip(("before", "after"), evaluations, strict=True):
            figures[when] = marks(found)
            figures[f"replies_{when}"] = [replies[0] for replies in found.replies]
        lines = (options.out / label / "metrics.jsonl").read_text().splitlines()
        save(options, label, figures | {"metrics": [*map(json.loads, lines)]})


def load(**options):
    return wb.TransformersWrapper.from_pretrained(DEFAULT_MODEL, device="cpu", **options)


def race_workbench(policy, env, rows, seed, note):
    callbacks = [lambda run: note(run.metrics[-1]["reward"])]
    trainer = wb.GRPOTrainer(policy, env, callbacks=callbacks, seed=seed, **RACE_SETTINGS)
    note(None)
    trainer.train(RACE["steps"], progress=False)


def race_trl(policy, env, rows, seed, note):
    """TRL trains a model that it loads by itself, whose weights are then put into ``policy``."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    check, rewards = AnswerCheck(), []
    check.read(rows, rows)

    def correct(prompts, completions, answer, **_):
        cases = zip(completions, answer, prompts, strict=True)
        rewards[:] = [check(c[0]["content"], a, p[-1]["content"]) for c, a, p in cases]
        return rewards

    class Note(TrainerCallback):
        def on_train_begin(self, *_, **__):
            note(None)

        def on_step_end(self, *_, **__):
            note(fmean(rewards))

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    # TRL's own warm-up begins with a rate of 0, so it is given our schedule.
    settings = wb.Settings(**RACE_SETTINGS)
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: settings.lr_factor(n + 1))
    data = Dataset.from_list([{"prompt": r["messages"], "answer": r["answer"]} for r in rows])
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=RACE["prompts"] * RACE["group"],
            num_generations=RACE["group"],
            max_completion_length=RACE["tokens"],
            max_steps=RACE["steps"],
            max_grad_norm=settings.max_grad_norm,
            shuffle_dataset=False,
            loss_type="grpo",
            seed=seed,
            save_strategy="no",
            report_to="none",
        )
        options = dict(callbacks=[Note()], optimizers=(optimizer, schedule))
        GRPOTrainer(model, correct, config, data, **options).train()
    policy.model.load_state_dict(model.state_dict())


def race(options):
    """TRL computes a prompt anew for each reply, so the prompts have one solved example only."""
    rows, held_out, examples = map(wb.load_prompts, write(RACE["task"], options))
    show_examples([*rows, *held_out], examples[:1])
    for row in [*rows, *held_out]:  # This is shorter than the model's own system message.
        row["messages"].insert(0, {"role": "system", "content": "Answer briefly."})
    for side in options.names:
        policy, times, rewards = load(max_new_tokens=RACE["tokens"]), [], []
        env = wb.ChatEnv(rows, RACE["group"], RACE["prompts"], shuffle=False)
        env = env.append_transform(wb.AnswerReward())

        def note(reward, times=times, rewards=rewards):
            times.append(time.process_time())
            rewards.append(reward)
            print(len(times) - 1, reward, f"{times[-1] - times[0]:.1f} s", flush=True)

        trainers = {"workbench": race_workbench, "trl": race_trl, "untrained": lambda *_: None}
        trainers[side](policy, env, rows, options.seed, note)
        figures = {"rewards": rewards[1:], "seconds": [t - times[0] for t in times[1:]]}
        print(side, found := wb.evaluate(policy, env, held_out))
        save(options, f"race-{side}-{options.seed}", figures | {"after": marks(found)})


def marks(evaluation):
    return evaluation.correct[:, 0].tolist()


def gain(after, before):
    differences = torch.tensor(after).double() - torch.tensor(before).double()
    low, high = paired_interval(differences)
    return f"{100 * differences.mean():+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def saved(options, pattern):
    return [json.loads(path.read_text()) for path in sorted(options.out.glob(f"{pattern}.json"))]


def report(options):
    print("| Task | Screening | Steps | Before | After | Gain | Best constant | Lead over it |")
    print("|---|--:|--:|--:|--:|---|---|---|")
    notes = []
    for name in [*GYM, "banking77"]:
        screened = [f"{s['right']:.0%}, {s['spread']}" for s in saved(options, f"screen-{name}")]
        start = f"| `{name}` | {''.join(screened)} |"
        runs = saved(options, f"train-{name}-*")
        for run in runs:
            answer, hits = best_constant([{"answer": answer} for answer in run["answers"]])
            before, after = run["before"], run["after"]
            print(
                f"{start} {len(run['metrics'])} | {fmean(before):.1%} | {fmean(after):.1%} | "
                f"{gain(after, before)} | {fmean(hits):.1%} (`{answer}`) | "
                f"{gain(after, hits)} |"
            )
            cut = fmean(row["truncated"] for row in run["metrics"])
            notes += [f"{name}, seed {run['seed']}: {run['seconds']:.0f} CPU s, {cut:.1%} cut off"]
            notes[-1] += f"; common replies {Counter(run['replies_after']).most_common(4)}"
            if name in GYM:
                task = generate(name)
                own = [
                    [
                        task.correct(r, row["entry"])
                        for r, row in zip(run[key], task.held_out, strict=True)
                    ]
                    for key in ("replies_after", "replies_before")
                ]
                notes[-1] += f"; its own checker gives {fmean(own[0]):.1%} after, {gain(*own)}"
        if not runs:
            print(start, "0 | | | | | |")
    print("", *notes, sep="\n")
    if saved(options, "race-trl-*"):
        draw(options)


def draw(options):
    figure = Plot(figsize=(9, 3.2), layout="constrained")
    by_step, by_second = figure.subplots(1, 2, sharey=True)
    panel(by_step, "Right replies in training, by step", "step")
    panel(by_second, "The same, by time", "CPU seconds on one thread")
    before = saved(options, "race-untrained-*")[0]["after"]
    print(f"\nThe race begins at {fmean(before):.1%}")
    for side, color in zip(("workbench", "TRL"), PALETTE, strict=False):
        for number, run in enumerate(saved(options, f"race-{side.lower()}-*")):
            style = dict(color=color, marker=".", alpha=0.3 if number else 1)
            steps = range(1, len(run["rewards"]) + 1)
            by_step.plot(steps, run["rewards"], **style)
            by_second.plot(run["seconds"], run["rewards"], **style, label=None if number else side)
            after, seconds = run["after"], run["seconds"][-1]
            print(f"{side}: {fmean(after):.1%}, {gain(after, before)}, {seconds:.0f} CPU s")
    by_step.set_ylim(0, 1.03)
    by_step.yaxis.set_major_formatter(PercentFormatter(1))
    by_second.legend(frameon=False, labelcolor=INK, loc="lower right")
    figure.savefig(options.picture, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = {command.__name__: command for command in (screen, train, race, report)}
    parser.add_argument("command", choices=commands)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/outside"))
    parser.add_argument("--picture", default="docs/images/outside-trl.png")
    parser.add_argument("--banking77", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    commands[options.command](options)


if __name__ == "__main__":
    main()
