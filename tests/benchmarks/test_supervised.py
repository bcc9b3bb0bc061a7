"""Whole steps of SFT and DPO beside TRL's, on the same tokens in the same order.

Each side has a process of its own, so that its heap and its peak memory are its own.
"""

import multiprocessing
import os
import random
import tempfile
import time
from typing import NamedTuple

import pytest
import torch

from tests.benchmarks.grpo_worker import peak_mb
from tests.benchmarks.test_grpo import TUNED
from tests.tiny import CHATML
from workbench.training.batches import Batches

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ROUNDS = int(os.environ.get("ROUNDS", 1))
LR = 1e-6
# It has no default system message, which all rows would share. Nor does it write anything after
# the stop token, which TRL would train.
TEMPLATE = CHATML.replace("<|im_end|>\n", "<|im_end|>")
HEADERS = 8  # The tokens that it adds to a prompt.
WORDS = ["time", "year", "way", "day", "thing", "world", "life", "hand", "part", "child", "eye"]
WORDS += ["place", "work", "week", "case", "point", "group", "number", "fact", "water", "room"]


class Job(NamedTuple):
    """Lengths are in tokens. ``shared`` is the start of the prompt that is the same in all rows."""

    rows: int
    prompt: int
    reply: int
    micro_batches: tuple[int, ...]
    shared: int = 0
    is_dpo: bool = False
    repeats: bool = False  # Whether each step has the same rows, whose reference scores are kept.


JOBS = {
    "dpo, first pass": Job(4, 48, 16, (1, 2, 4), is_dpo=True),
    "dpo, later passes": Job(4, 48, 16, (2, 4), is_dpo=True, repeats=True),
    "sft, nothing shared": Job(8, 32, 32, (2, 4, 8)),
    "sft, few-shot prefix": Job(8, 112, 16, (2, 4, 8), shared=96),
}
SIDES = [
    (name, side)
    for name, job in JOBS.items()
    for side in ("workbench", *(f"trl_{size}" for size in job.micro_batches))
]
our_losses = {}


def make_pairs(job):
    """Random words of one token each. Rows are of one length, so TRL has nothing to pad."""
    chance = random.Random(0)

    def words(count):
        return chance.choices(WORDS, k=count)

    shared = words(job.shared)
    return [
        {"prompt": " ".join(shared + words(job.prompt - job.shared - HEADERS))}
        | {side: " ".join(words(job.reply - 1)) for side in ("chosen", "rejected")}
        for _ in range(job.rows * (1 if job.repeats else 1 + ROUNDS))
    ]


def load():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokenizer


def run_workbench(job, report):
    import workbench as wb

    policy, pairs = wb.TransformersWrapper(*load()), make_pairs(job)
    options = dict(batch_size=job.rows, lr=LR, warmup=0)
    if job.is_dpo:
        trainer = wb.DPOTrainer(policy, pairs, **options)
    else:
        rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
        trainer = wb.SFTTrainer(policy, rows, **options)
    shapes = {(len(m), int(m.sum())) for row in trainer.source.rows for m in row.masks}
    assert shapes == {(job.prompt + job.reply, job.reply)}, shapes
    while True:
        computed = policy.tokens_computed
        report(trainer.step()["loss"], tokens=policy.tokens_computed - computed)


def run_trl(job, micro_batch, report):
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Report(TrainerCallback):
        def on_log(self, *_, logs, **__):
            report(logs["loss"])

    batches = Batches(make_pairs(job), job.rows)
    names = {"chosen": "chosen", "rejected": "rejected"} if job.is_dpo else {"completion": "chosen"}
    data = Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": pair["prompt"]}]}
            | {name: [{"role": "assistant", "content": pair[side]}] for name, side in names.items()}
            for step in range(1 if job.repeats else 1 + ROUNDS)
            for pair in batches(step + 1)
        ]
    )
    model, tokenizer = load()
    with tempfile.TemporaryDirectory() as folder:
        settings = (trl.DPOConfig if job.is_dpo else trl.SFTConfig)(
            folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=job.rows // micro_batch,
            train_sampling_strategy="sequential",
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_steps=1 + ROUNDS,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **{"precompute_ref_log_probs": True} if job.repeats else {},
        )
        options = dict(train_dataset=data, processing_class=tokenizer, callbacks=[Report()])
        (trl.DPOTrainer if job.is_dpo else trl.SFTTrainer)(model, args=settings, **options).train()


def work(job, side, pipe):
    def report(loss, **more):
        """Answer, then wait to be asked for the next step."""
        pipe.send({"loss": loss, "cpu": time.process_time(), "peak_rss_mb": peak_mb()} | more)
        if not pipe.recv():
            raise SystemExit

    if side == "workbench":
        run_workbench(job, report)
    else:
        run_trl(job, int(side.removeprefix("trl_")), report)


@pytest.mark.parametrize(("name", "side"), SIDES)
def test_training(benchmark, monkeypatch, name, side):
    """TRL's speed depends on the size of its micro-batches, so it gets several."""
    benchmark.group = name
    for variable, value in TUNED.items():  # TRL's large temporary tensors would fault in anew.
        monkeypatch.setenv(variable, value)
    context = multiprocessing.get_context("forkserver")  # So that the imports are paid for once.
    context.set_forkserver_preload(
        ["workbench.training.supervised", "trl.trainer.dpo_trainer", "trl.trainer.sft_trainer"]
    )
    pipe, theirs = context.Pipe()
    worker = context.Process(target=work, args=(JOBS[name], side, theirs), daemon=True)
    worker.start()
    theirs.close()
    steps = [pipe.recv()]  # This one warms up.

    def step():
        pipe.send(True)
        steps.append(pipe.recv())

    benchmark.pedantic(step, rounds=ROUNDS)
    pipe.send(False)
    worker.join()
    cpu_seconds = (steps[-1]["cpu"] - steps[0]["cpu"]) / (len(steps) - 1)
    benchmark.extra_info.update(peak_rss_mb=steps[-1]["peak_rss_mb"], cpu_seconds=cpu_seconds)
    benchmark.extra_info["steps"] = steps
    losses = [each["loss"] for each in steps]
    if side == "workbench":
        our_losses[name] = losses
    elif name in our_losses:
        assert losses == pytest.approx(our_losses[name], abs=1e-3)
