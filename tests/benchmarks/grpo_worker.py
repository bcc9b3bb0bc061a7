"""One side of a GRPO benchmark, in a process of its own so that its peak memory is its own.

It reads the prompts as a line of JSON and does a step to warm up. It then does a step for each
further line that it reads. After each step it writes a line of JSON.
"""

import itertools
import json
import os
import random
import resource
import sys
import tempfile

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOBS = {
    "short": dict(prompts=8, group=8, new_tokens=6),
    "long": dict(prompts=2, group=8, new_tokens=96),
    "multi-turn": dict(prompts=2, group=8, new_tokens=16),
    "brief": dict(prompts=2, group=8, new_tokens=24),
}
LR = 1e-6


def coin():
    """A reward that differs within every group, so that every group is trained."""
    return random.random()


def workbench_steps(work, job, conversations, path="auto"):
    import workbench as wb

    options = {}
    if job["name"] == "multi-turn":
        # The untrained model seldom calls the tool, so after any other reply the user calls it.
        def user(history):
            return f"The calculator says {wb.calculator(f'{len(history)} * 37')}. Go on."

        options = dict(tools=[wb.calculator], user=user, max_turns=4)
    policy = wb.TransformersWrapper.from_pretrained(
        job["model"],
        device="cpu",
        max_new_tokens=job["new_tokens"],
        path=path,
        autocast=torch.bfloat16 if job["bf16"] else None,
        inline_tools=bool(options),
    )

    def make_env():
        policy.max_new_tokens = job["new_tokens"]
        env = wb.ChatEnv(conversations, job["group"], job["prompts"], shuffle=False, **options)
        return env.append_transform(wb.Reward(coin))

    trainer = wb.GRPOTrainer(policy, env := make_env(), lr=LR, warmup=0)
    for number in itertools.count():
        if number == 1 and "tenfold" in job:  # The warm-up is of the small job.
            job[job["tenfold"]] *= 10
            trainer.env = make_env()
        computed = policy.tokens_computed
        if work == "step":
            row = trainer.step()
            assert row["no_spread"] == 0 and (job["bf16"] or row["logprob_gap"] < 1e-3)
            kept = {k: v for k, v in row.items() if k.startswith(("seconds/", "response_tokens"))}
        else:
            masks = wb.episodes(env.rollout(policy=policy))["masks", "full"]
            kept = {"response_tokens": sum(int(mask.sum()) for mask in masks) / len(masks)}
        yield kept | {"tokens_computed": policy.tokens_computed - computed}


def batches_of_ids(tokenizer, job, conversations):
    for start in range(0, len(conversations), job["prompts"]):
        chosen = conversations[start : start + job["prompts"]]
        yield tokenizer.apply_chat_template(chosen, add_generation_prompt=True, return_dict=False)


def generate_steps(job, conversations):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    for ids in batches_of_ids(tokenizer, job, conversations):
        batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        out = model.generate(
            **batch,
            do_sample=True,
            top_k=0,
            max_new_tokens=job["new_tokens"],
            num_return_sequences=job["group"],
        )
        stops = out[:, batch["input_ids"].shape[1] :] == tokenizer.eos_token_id
        yield {"response_tokens": (stops.cumsum(1) <= stops.long()).sum(1).float().mean().item()}


def vllm_steps(job, conversations):
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_TARGET_DEVICE="cpu",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    from vllm import LLM, SamplingParams

    threads = torch.get_num_threads()
    engine = LLM(
        job["model"],
        dtype="float32",
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=64,
        block_size=32,  # Its smallest, which lets it share the most of a prefix.
        kv_cache_memory_bytes=1 << 30,
        enable_prefix_caching=True,
    )
    torch.set_num_threads(threads)
    settings = SamplingParams(n=job["group"], max_tokens=job["new_tokens"], logprobs=0)
    for ids in batches_of_ids(engine.get_tokenizer(), job, conversations):
        engine.reset_prefix_cache()  # As after every update.
        out = engine.generate([{"prompt_token_ids": row} for row in ids], settings, use_tqdm=False)
        lengths = [len(sample.token_ids) for request in out for sample in request.outputs]
        yield {"response_tokens": sum(lengths) / len(lengths)}


def run_trl(job, conversations, report):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    lengths = []

    def coins(completion_ids, **_):
        lengths[:] = map(len, completion_ids)
        return [coin() for _ in lengths]

    class Report(TrainerCallback):
        def on_step_end(self, *_, **__):
            report({"response_tokens": sum(lengths) / len(lengths)})

    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=bool(job["bf16"]),
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=job["micro_batch"],
            gradient_accumulation_steps=job["prompts"] * job["group"] // job["micro_batch"],
            num_generations=job["group"],
            max_completion_length=job["new_tokens"],
            shuffle_dataset=False,
            learning_rate=LR,
            loss_type="grpo",
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_dict({"prompt": conversations})
        GRPOTrainer(job["model"], coins, settings, data, callbacks=[Report()]).train()


def peak_mb():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    with open("/proc/self/status") as status:  # On Linux, ru_maxrss starts at the parent's peak.
        return int(status.read().split("VmHWM:")[1].split()[0]) / 2**10


def main(side, work, name, *overrides):
    job = dict(JOBS[name], name=name, model=MODEL, bf16=0)
    for key, value in (override.split("=") for override in overrides):
        job[key] = int(value) if value.isdigit() else value
    conversations = json.loads(sys.stdin.readline())
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    random.seed(0)
    torch.manual_seed(0)

    def report(figures):
        """Answer, then wait to be asked for the next step."""
        print(json.dumps(figures | {"peak_rss_mb": peak_mb()}), file=answers, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    if job.get("cold"):  # No warm-up: the timed step includes loading the model.
        report({})
    if side == "trl":
        return run_trl(job, conversations, report)
    steps = {
        "workbench": lambda: workbench_steps(work, job, conversations),
        "padded": lambda: workbench_steps(work, job, conversations, "padded"),
        "generate": lambda: generate_steps(job, conversations),
        "vllm": lambda: vllm_steps(job, conversations),
    }
    for figures in steps[side]():
        report(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
