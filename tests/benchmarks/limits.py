"""What grows with the input: many turns, a long prompt, and episodes with large data rows.

python -m tests.benchmarks.limits [turns] [prompt] [rows]
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import workbench as wb
from tests.benchmarks.grpo_worker import peak_mb
from tests.chat.helpers import Scripted, stock_format
from tests.tiny import WORDS, tiny_model, tiny_tokenizer
from workbench.runs.run import save_batch


def env_seconds(template, turns):
    """The CPU time of a rollout of 16 rows, less its policy's. No two rows hear the same."""
    script, said, in_policy = Scripted(["Go on."], stock_format(template)), [], []

    def policy(td):
        start = time.process_time()
        td = script(td)
        in_policy.append(time.process_time() - start)
        return td

    def user(history):
        said.append(None)
        return f"This is message {len(said)}."

    env = wb.ChatEnv(["Hello", "Hi"], 8, 2, user=user, max_turns=turns)
    env.bind(script)
    start = time.process_time()
    assert env.rollout(policy=policy).shape == (16, turns)
    return time.process_time() - start - sum(in_policy)


def turns():
    for template in ("smollm2", "qwen2_5", "qwen3"):
        env_seconds(template, 5)
        # Means, as the least time would be that of a rollout which the garbage collector missed.
        runs = [[env_seconds(template, n) for n in (*[5] * 10, 50)] for _ in range(4)]
        few, many = np.mean([run[:-1] for run in runs]), np.mean([run[-1] for run in runs])
        print(f"{template}: 5 turns {few:.3f} s, 50 turns {many:.2f} s, {many / few:.1f} times")


def memory_of(job):
    sizes = dict(hidden_size=128, intermediate_size=512, head_dim=32, max_position_embeddings=2**15)
    model = tiny_model(**sizes)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), token_budget=1024, seed=0)

    def work(length):
        prompt = torch.randint(2, WORDS, (length,))
        rows = [torch.cat([prompt, torch.randint(2, WORDS, (32,))]) for _ in range(8)]
        with torch.set_grad_enabled("backward" in job):
            if job == "sampling":
                return policy.sample([prompt] * 8, [32] * 8)
            if job.startswith("plain"):
                out = model(rows[0][None], use_cache=False, logits_to_keep=32).logits
            else:
                out = torch.cat(policy.log_probs(rows, [torch.arange(length + 32) >= length] * 8))
            return out.sum().backward() if out.requires_grad else None

    work(64)
    before, start = peak_mb(), time.process_time()
    work(16_000)
    print(f"{job}: {peak_mb() - before:.0f} MiB, {time.process_time() - start:.1f} s", flush=True)


def prompt():
    for job in ("plain", "sampling", "scoring", "plain with backward", "scoring with backward"):
        process = multiprocessing.get_context("fork").Process(target=memory_of, args=(job,))
        process.start()
        process.join()


def rows():
    data = [{"messages": f"Question {n}", "document": str(n) * 200_000} for n in range(8)]
    batch = wb.episodes(wb.ChatEnv(data).rollout(policy=Scripted(["An answer."])))
    with tempfile.TemporaryDirectory() as folder:
        save_batch(batch, Path(folder))
        print(f"64 episodes: {sum(f.stat().st_size for f in Path(folder).iterdir()) / 1e6:.2f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (prompt, rows, turns):  # The forks come first, while the heap is still small.
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
