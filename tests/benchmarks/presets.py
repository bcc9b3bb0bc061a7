"""Train each preset, and LoRA, on the demo task, and print the table of docs/results.md.

python -m tests.benchmarks.presets [--seeds 0 1] [--names grpo lora]
"""

import tyro

import workbench as wb

NAMES = ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "lora")


def percent(result):
    return f"{result.accuracy:.0%} ({result.low:.0%} to {result.high:.0%})"


def load(**options):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return wb.TransformersWrapper.from_pretrained(name, max_new_tokens=6, **options)


def main(names: tuple[str, ...] = NAMES, seeds: tuple[int, ...] = (0, 1), steps: int = 20):
    task = wb.largest_number()
    reward = wb.Reward(task.correct)
    judge = wb.ChatEnv(task.train).append_transform(reward)
    print("Untrained:", percent(wb.evaluate(load(), judge, task.held_out)), end="\n\n")
    print("| Objective |", *(f"Seed {seed} |" for seed in seeds))
    print("|---" * (1 + len(seeds)) + "|")
    for name in names:
        print(f"| `{name}` |", end=" ", flush=True)
        for seed in seeds:
            policy = load(lora=16 if name == "lora" else None, seed=seed)
            env = wb.ChatEnv(task.train, 16, 8, seed=seed).append_transform(reward)
            objective = "grpo" if name == "lora" else name
            # Two updates a step, or every ratio would be 1 and the surrogates could not differ.
            wb.GRPOTrainer(policy, env, objective, minibatches=2, seed=seed).train(steps, False)
            print(percent(wb.evaluate(policy, judge, task.held_out)), "|", end=" ", flush=True)
        print()


if __name__ == "__main__":
    tyro.cli(main)
