# %% [markdown]
# # LLM integration
#
# You will build a whole GRPO system from its parts, with no trainer class: word problems in a
# `ChatEnv`, two rewards that run at the same time, one model that samples and one that learns, a
# collector, a replay buffer, advantages, the loss, and the weight sync that closes the loop. You
# will test the model on held-out problems before and after. It takes about 4 minutes to run on two
# cores. The settings below switch the sampling to vLLM, and the problems to the real GSM8K.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import random
from collections import Counter

import matplotlib.pyplot as plt
import torch

import workbench as wb
from workbench import course

BACKEND = os.environ.get("WORKBENCH_BACKEND", "transformers")  # Or "vllm".
SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Less of everything, for a quick check.

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = None  # A rank, such as 16, trains only adapters, so that a larger model fits.
GSM8K = None  # The training and the test set. The last section shows how to name them.
STEPS = 2 if SHORT else 18
HELD_OUT = 6 if SHORT else 120
course.style_plots()

# %% [markdown]
# ## Problems
#
# A GSM8K row has a question, and a worked answer that ends in `#### number`. The problems below
# have that form, and are easy enough that a model with 135 million weights sometimes gets one
# right. It has to, because RL can only strengthen what the model already does now and then.
#
# Some problems are *held out*: training never sees them, so they can show whether the model has
# learned more than its training answers. Here they are the same six stories with other numbers.

# %%
STORIES = [  # Each story with its working, for the numbers a and b.
    ("Mia has {a} stamps and buys {b} more. How many stamps has she now?", "{a} + {b}", "sum"),
    ("There are {a} red cars and {b} blue cars. How many cars are there?", "{a} + {b}", "sum"),
    ("Leo has {sum} marbles and loses {b}. How many are left?", "{sum} - {b}", "a"),
    ("A box holds {a} eggs. How many eggs are in {b} boxes?", "{a} * {b}", "product"),
    ("A ticket costs ${a}. How much do {b} tickets cost?", "{a} * {b}", "product"),
    ("{product} sweets are shared by {b} friends. How many does each get?", "{product} / {b}", "a"),
]


def problem(story, a, b):
    question, working, result = story
    numbers = {"a": a, "b": b, "sum": a + b, "product": a * b}
    answer = f"{working.format(**numbers)} = {numbers[result]}\n#### {numbers[result]}"
    return {"question": question.format(**numbers), "answer": answer}


rows = [problem(story, a, b) for story in STORIES for a in range(4, 16) for b in range(2, 10)]
random.Random(0).shuffle(rows)

task = wb.gsm8k(*GSM8K) if GSM8K else wb.gsm8k(train=rows[:288], held_out=rows[288:])
held_out = task.held_out[:HELD_OUT]
task

# %% [markdown]
# `wb.gsm8k` has put the gold number in `answer`, and added a system message that asks for a
# `<think>` block and an `<answer>` block. So small a model also needs to see that form, so each
# prompt gets a worked example. GSM8K's problems take several steps, and get a second example.

# %%
example = [
    {"role": "user", "content": "Tom has 3 apples and finds 2 more. How many apples has he now?"},
    {"role": "assistant", "content": "<think>3 + 2 = 5</think><answer>5</answer>"},
]
if GSM8K:
    question = "Ada buys 4 pens at $3 each and a book for $6. What change does she get from $20?"
    thought = "The pens cost 4 * 3 = 12. She spends 12 + 6 = 18. Her change is 20 - 18 = 2."
    example += [
        {"role": "user", "content": question},
        {"role": "assistant", "content": f"<think>{thought}</think><answer>2</answer>"},
    ]
for row in task.train + held_out:
    row["messages"][1:-1] = example
task.train[0]

# %% [markdown]
# ## Two models
#
# Sampling and learning want different things. Sampling wants a fast engine with a KV cache, and
# learning wants gradients and an optimiser. So there are two copies of the model. Both wrappers
# read and write the same keys, and nothing below this cell knows which one samples.

# %%
settings = dict(temperature=0.8, max_new_tokens=96 if GSM8K else 32, seed=0)

if BACKEND == "vllm":  # It needs no adapters, because a sync merges them into its weights.
    inference_model = wb.vLLMWrapper.from_pretrained(MODEL, **settings)
else:
    assert BACKEND == "transformers", f"BACKEND is 'transformers' or 'vllm', not {BACKEND!r}."
    inference_model = wb.TransformersWrapper.from_pretrained(MODEL, lora=LORA, **settings)

# GSM8K's replies are longer, so each layer is recomputed in the backward pass to save memory.
training_model = wb.TransformersWrapper.from_pretrained(
    MODEL, lora=LORA, gradient_checkpointing=bool(GSM8K), **settings
)
inference_model.sync(training_model)
inference_model

# %% [markdown]
# ## The env and its rewards
#
# The env asks each problem eight times. Two transforms then score every reply:
#
# - `ShapedCorrectnessReward` gives 1 for the right number, and 0.1 for each block in good form.
# - `KLRewardTransform` takes a little away for straying from a frozen copy of the model.
#
# Neither reads what the other writes, so they can run at the same time.

# %%
env = wb.ChatEnv(task.train, group_size=8, prompts_per_batch=2, seed=0)
env = env.append_transform(wb.ShapedCorrectnessReward())
env = env.append_transform(wb.KLRewardTransform(training_model.reference(), coef=0.01))
env.concurrent = True

# %% [markdown]
# ## Before training
#
# `wb.evaluate` asks each held-out problem once, taking the likeliest token each time. Only the
# right number counts. The interval says how far the accuracy could move with other such problems.

# %%
before = wb.evaluate(inference_model, env, held_out)
before

# %% [markdown]
# ## Collector and replay buffer
#
# The collector runs the inference model in the env, and writes each batch of episodes to the
# buffer. The buffer hands out whole groups, because an advantage compares a reply with the others
# to the same problem. With `max_age=0` it hands out only what the newest weights sampled.

# %%
buffer = wb.ReplayBuffer(wb.RaggedTokenStorage(256), wb.GroupSampler(max_age=0), seed=0)
collector = wb.Collector(env, inference_model, buffer=buffer)

first = collector.collect()
wb.show(first, max_episodes=4)

# %% [markdown]
# The graph has the two rewards side by side, with the time that each has just taken.

# %%
env.graph

# %% [markdown]
# ## One update, piece by piece
#
# Draw the groups, and subtract from each reward the mean of its group. GRPO usually divides by the
# group's spread as well. That would mislead here: where all eight replies are wrong and in good
# form, only the tiny KL term tells them apart, and it would count as much as a right answer.


# %%
def advantages(batch):
    return wb.group_advantages(batch["reward"], wb.advantages.mean_only, group=batch["group"])


batch = buffer.sample()
batch["advantage"] = advantages(batch)
wb.show(batch, color="advantage", max_episodes=4)

# %% [markdown]
# The loss runs the *training* model over the tokens that the *inference* model sampled. That is
# sound only if both give those tokens the same probabilities, and `logprob_gap` is the largest
# difference between their log-probs. In float32 it is rounding error. On a GPU the models compute
# in 16 bits, and the importance weights, cut off at 2, correct for the larger gap.

# %%
loss = wb.GRPOLoss(training_model, importance_cap=2.0)
lr = 1e-4 if LORA else 5e-6
optimizer = torch.optim.AdamW(training_model.parameters(), lr, weight_decay=0, fused=True)


def update(batch):
    optimizer.zero_grad()
    report = loss.backward(batch)
    torch.nn.utils.clip_grad_norm_(training_model.parameters(), 1.0)
    optimizer.step()
    training_model.version += 1
    return report


update(batch)

# %% [markdown]
# ## Weight sync
#
# Only the training model has changed. Score one reply with both, before and after a sync.

# %%
tokens, masks = batch["tokens", "full"][:1], batch["masks", "full"][:1]


@torch.no_grad()
def gap():
    (sampled,) = inference_model.log_probs(tokens, masks, temperature=1.0)
    (trained,) = training_model.log_probs(tokens, masks, temperature=1.0)
    return float((sampled.cpu() - trained.cpu()).abs().max())


stale = gap()
inference_model.sync(training_model)
synced = gap()
print(f"before the sync {stale:.1e}, after it {synced:.1e}")
assert synced < stale and inference_model.version == 1

# %% [markdown]
# Leave the sync out, and nothing crashes: the run just keeps sampling from the first weights. That
# is why each episode carries the `policy_version` that sampled it. With vLLM, `sync` also empties
# the engine's prefix cache, and raises unless the engine then scores as the training model does.
#
# ## The loop
#
# Collect, advantages, loss, step, sync.

# %%
log = [first["rewards"]]
for _ in range(STEPS - 1):
    episodes = collector.collect()
    assert (episodes["policy_version"] == training_model.version).all()

    batch = buffer.sample()
    batch["advantage"] = advantages(batch)
    report = update(batch)
    inference_model.sync(training_model)

    log.append(episodes["rewards"])

report

# %%
terms = torch.stack(log)  # [steps, episodes]
steps = range(1, len(log) + 1)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for name in ("correct", "think_block", "answer_block"):
    left.plot(steps, terms[name].mean(1), label=name)
    print(f"{name:<13}", *(f"{part.mean():.0%}" for part in terms[name].split(6)), sep="  ")
left.set(title="Share of replies that earn each term", xlabel="step", ylim=(0, 1.05))
left.legend()
right.plot(steps, terms["kl"].mean(1), color="gray")
right.set(title="KL from the first model, nats per reply", xlabel="step")
plt.show()

# %% [markdown]
# Each printed figure is the mean of six steps. A single step has only two problems, so its mean
# depends mostly on which two they are.

# %%
wb.show(episodes, max_episodes=4)

# %% [markdown]
# ## After training
#
# Ask the same held-out problems again. `compare` pairs the two replies to each problem, which
# shows a small change more surely than the two separate intervals do. The gain is established only
# if its own interval leaves out zero.

# %%
after = wb.evaluate(inference_model, env, held_out)
gain = after.compare(before)

print("Before:", before)
print("After: ", after)
print("Gain:  ", gain)
print("The interval", "includes zero." if gain.low <= 0 <= gain.high else "leaves out zero.")

# %% [markdown]
# Accuracy can also rise with no gain in skill. The model may only have learned to finish its reply
# in the right form, or to give a common answer. So check both.

# %%
for name, result in {"Before": before, "After": after}.items():
    finished = sum("</answer>" in reply for (reply,) in result.replies)
    print(f"{name}, {finished} of {len(held_out)} replies close their answer block.")

((commonest, count),) = Counter(row["answer"] for row in held_out).most_common(1)
print(f"Always answering {commonest} would score {count / len(held_out):.1%}.")

# %% [markdown]
# `wb.GRPOTrainer(training_model, env, sampler=inference_model)` is this loop, with evaluation,
# checkpoints and a run folder around it.
#
# ## The real GSM8K
#
# Change these settings at the top, and run the notebook again. It then needs `pip install peft
# datasets`. `GSM8K` also takes the paths of two files, such as `("train.jsonl", "test.jsonl")`.
#
# ```python
# MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# LORA = 16
# GSM8K = ("openai/gsm8k:main@train", "openai/gsm8k:main@test")
# STEPS = 12
# ```
#
# *Results* in the manual (`docs/results.md`) reports such a run on a CPU, with its cost.
#
# ## Things to try
#
# - Set `BACKEND = "vllm"`. *vLLM* in the manual says how to install it, on a CPU too.
# - Give `vLLMWrapper.from_pretrained` a `url=`, to sample on a `vllm serve` with GPUs of its own.
# - Take the sync out of the loop. Which line notices?
# - Set `max_age=1`, so that each batch is trained on twice. Watch `clipped` in the report.
# - Raise `coef` to 0.5. What happens to the KL, and to the form?
# - Give `held_out` a story that is not in `STORIES`. Does what the model learned carry over?
