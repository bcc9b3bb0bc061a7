"""Show that SFT and DPO learn on held-out data: ten of BANKING77's intents, listed in the prompt.

python -m tests.benchmarks.learn_supervised sft FOLDER   # FOLDER has train.csv and test.csv
python -m tests.benchmarks.learn_supervised dpo FOLDER --steps 12
"""

import argparse
import random
import sys
import time
from pathlib import Path

import torch

import workbench as wb
from workbench.objectives.preference import encode_pairs
from workbench.training.evaluation import Evaluation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTENTS, HELD_OUT, BATCH = 10, 150, 12


def make_pairs(folder, seed):
    """Training and held-out pairs. The right intent is chosen, and a random other one rejected."""
    chance = random.Random(seed)
    train, test = (
        wb.load_prompts(folder / name, prompt_column="text", answer_column="category")
        for name in ("train.csv", "test.csv")
    )
    intents = random.Random(0).sample(sorted({row["answer"] for row in train}), INTENTS)
    system = {"role": "system", "content": f"Reply with the intent: {', '.join(intents)}."}

    def pairs(rows):
        return [
            {
                "prompt": [system, *row["messages"]],
                "chosen": row["answer"],
                "rejected": chance.choice([name for name in intents if name != row["answer"]]),
            }
            for row in rows
            if row["answer"] in intents
        ]

    return pairs(train), random.Random(0).sample(pairs(test), HELD_OUT)


def sft(policy, train, held_out, **options):
    def rows(pairs):
        return [{"messages": pair["prompt"], "answer": pair["chosen"]} for pair in pairs]

    def correct(response, answer):
        return response.strip() == answer

    env = wb.ChatEnv(rows(held_out)).append_transform(wb.Reward(correct))
    trainer = wb.SFTTrainer(policy, rows(train), eval_rows=rows(held_out), lr=1e-4, **options)
    return trainer, "Greedy reply is the intent", lambda: wb.evaluate(policy, env, warn=False)


def dpo(policy, train, held_out, **options):
    encoded = encode_pairs(policy, held_out)
    tokens = [row for pair in encoded for row in pair.tokens]
    masks = [mask for pair in encoded for mask in pair.masks]

    leads = []

    def share(right):
        return Evaluation([{"messages": p["prompt"]} for p in held_out], [], right.float(), 0.0)

    @torch.no_grad()
    def rank():
        scores = torch.stack([row.sum() for row in policy.log_probs(tokens, masks)]).view(-1, 2)
        leads.append((scores[:, :1] - scores[:, 1:]).cpu())
        if leads[1:]:  # The first scores are the reference's.
            print(f"Pairs that moved the right way: {share(leads[-1] > leads[0]).pass_at(1)}")
        return share(leads[-1] > 0)

    return wb.DPOTrainer(policy, train, lr=3e-5, **options), "Chosen reply is the likelier", rank


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("method", choices=["sft", "dpo"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()

    policy = wb.TransformersWrapper.from_pretrained(given.model, max_new_tokens=16)
    options = dict(batch_size=BATCH, warmup=2, seed=given.seed, out=given.out)
    options |= dict(schedule="linear", decay_steps=given.steps)
    method = sft if given.method == "sft" else dpo
    trainer, name, measure = method(policy, *make_pairs(given.folder, given.seed), **options)
    before = measure()
    run = trainer.train(given.steps, progress=False)
    after = measure()
    for when, result in (("before", before), ("after", after)):
        print(f"{name}, {when}: {result.pass_at(1)}")
        if run.summary[when]:
            print(f"Held-out loss, {when}: {run.summary[when]['eval_loss']:.3g}")
    print(f"Change: {(change := after.compare(before))}\nCPU seconds: {time.process_time():.0f}")
    if change.low <= 0:
        sys.exit("The gain is not beyond its interval.")


if __name__ == "__main__":
    main()
