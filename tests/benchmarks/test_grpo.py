"""A whole GRPO step beside TRL's, and sampling alone beside transformers and vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.wrappers import kernels

TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
ROUNDS = int(os.environ.get("ROUNDS", 2))


def conversations(job):
    if job == "short":
        return [row["messages"] for row in wb.largest_number(512).train]
    try:
        rows = wb.load_prompts(os.environ.get("GSM8K") or "openai/gsm8k:main@test")
    except (OSError, ValueError) as error:
        if os.environ.get("GSM8K"):
            raise
        pytest.skip(f"GSM8K is out of reach ({error}). Give a local copy: make bench GSM8K=path")
    return [row["messages"] for row in rows[:512]]


def measure(benchmark, side, work, job, *overrides, prompts=None, env=(), rounds=ROUNDS):
    python = os.environ.get("VLLM_PYTHON") if side == "vllm" else sys.executable
    if not python:
        pytest.skip("Set VLLM_PYTHON to a Python that has vLLM for this CPU.")
    prompts = prompts or conversations(job)
    command = [python, Path(__file__).with_name("grpo_worker.py"), side, work, job, *overrides]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, env=os.environ | dict(env), **pipes) as worker:
        steps = []

        def step(line=""):
            print(line, file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
            assert answer, f"The {side} worker ended with code {worker.wait()}."
            steps.append(json.loads(answer))

        step(json.dumps(prompts))
        benchmark.pedantic(step, rounds=rounds)
    benchmark.extra_info.update(peak_rss_mb=steps[-1]["peak_rss_mb"], steps=steps[1:])


MICRO_BATCHES = {"short": (8, 16, 32), "long": (4, 8, 16)}  # The long job has 16 rows in all.
SIDES = {job: ["workbench", *(f"trl_{n}" for n in sizes)] for job, sizes in MICRO_BATCHES.items()}


@pytest.mark.parametrize(("job", "side"), [(job, side) for job in SIDES for side in SIDES[job]])
@pytest.mark.parametrize("malloc", ["stock", "tuned"])
def test_step(benchmark, malloc, job, side):
    """TRL's speed depends on the size of its micro-batches, so it gets several."""
    benchmark.group = f"step, {job} job, {malloc} malloc"
    side, _, size = side.partition("_")
    sizes = [f"micro_batch={size}"] if size else []
    measure(benchmark, side, "step", job, *sizes, env=TUNED if malloc == "tuned" else {})


@pytest.mark.parametrize(("job", "side"), [(job, side) for job in SIDES for side in SIDES[job]])
def test_bfloat16(benchmark, job, side):
    """Both sides keep float32 weights, and compute under autocast."""
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("This CPU has no AVX-512 instructions for bfloat16.")
    benchmark.group = f"step, {job} job, bfloat16"
    side, _, size = side.partition("_")
    measure(benchmark, side, "step", job, "bf16=1", *([f"micro_batch={size}"] if size else []))


@pytest.mark.parametrize("side", ["workbench", "padded"])
def test_many_turns(benchmark, side):
    benchmark.group = "step, 4 turns with tools"
    measure(benchmark, side, "step", "multi-turn", rounds=1)


@pytest.mark.parametrize("tenfold", ["nothing", "prompts", "group", "new_tokens"])
def test_scale(benchmark, tenfold):
    benchmark.group = f"step, brief job, ten times {tenfold}"
    overrides = [f"tenfold={tenfold}"] * (tenfold != "nothing")
    measure(benchmark, "workbench", "step", "brief", *overrides, rounds=1)


def test_scale_of_the_model(benchmark):
    benchmark.group = "first step, long job, SmolLM2-360M"
    model = "model=HuggingFaceTB/SmolLM2-360M-Instruct"
    measure(benchmark, "workbench", "step", "long", model, "cold=1", rounds=1)


def test_scale_of_the_prompt(benchmark):
    from transformers import AutoTokenizer

    benchmark.group = "first step, brief job, prompts of 4,096 tokens"
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer.encode(" ".join(chat[-1]["content"] for chat in conversations("long")))
    texts = [tokenizer.decode(ids[start : start + 4096]) for start in (0, 4096)]
    prompts = [[{"role": "user", "content": text}] for text in texts]
    measure(benchmark, "workbench", "step", "brief", "cold=1", prompts=prompts, rounds=1)


def test_busy_neighbour(benchmark):
    benchmark.group = "step, short job, beside a process that spins"
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            measure(benchmark, "workbench", "step", "short")
        finally:
            neighbour.kill()


@pytest.mark.parametrize("side", ["workbench", "torch"])
def test_floor_of_a_matmul(benchmark, side):
    benchmark.group = "a float32 matmul of 2048³, 17.2 GFLOP"
    square, out = torch.randn(2, 2048, 2048)
    if side == "torch":
        benchmark.pedantic(out.addmm_, (square, square), rounds=20)
    else:
        arrays = square.numpy(), square.numpy(), out.numpy()
        benchmark.pedantic(kernels.current().matmul, (*arrays, True), rounds=20)


@pytest.mark.parametrize("work", ["sum", "neg_"])
def test_floor_of_memory(benchmark, work):
    benchmark.group = "reading 1 GB, or reading and writing it"
    benchmark.pedantic(getattr(torch.ones(250_000_000), work), rounds=10)


@pytest.mark.parametrize("side", ["workbench", "generate", "vllm"])
@pytest.mark.parametrize("job", ["short", "long"])
def test_sampling(benchmark, job, side):
    benchmark.group = f"sampling, {job} job"
    measure(benchmark, side, "sampling", job)
