# %% [markdown]
# # LLM integration
#
# You will build a whole GRPO system from its parts, with no trainer class: word problems in a
# `ChatEnv`, two rewards that run at the same time, one model that samples and one that learns, a
# collector, a replay buffer, advantages, the loss, and the weight sync that closes the loop. It
# runs in about four minutes on two CPU cores. One line switches the sampling to vLLM, and one
# switches the problems to the real GSM8K.

# %%
import os

import matplotlib.pyplot as plt
import torch

import workbench as wb

BACKEND = os.environ.get("WORKBENCH_BACKEND", "transformers")  # Or "vllm".
USE_GSM8K = False  # True downloads it. It needs a larger model, and a GPU.

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Fewer steps, for a quick check.

# %% [markdown]
# ## Problems
#
# A GSM8K row has a question, and a worked answer that ends in `#### number`. These are written in
# that form, and are easy enough that a model with 135 million weights sometimes gets one right.
# It has to: RL can only strengthen what the model already does now and then.

# %%
PROBLEMS = [
    ("Mia has 7 stamps and buys 5 more. How many stamps has she now?", "7 + 5", 12),
    ("A box holds 6 eggs. How many eggs are in 3 boxes?", "6 * 3", 18),
    ("Leo has 15 marbles and loses 4. How many are left?", "15 - 4", 11),
    ("There are 9 red cars and 8 blue cars. How many cars are there?", "9 + 8", 17),
    ("A ticket costs $5. How much do 4 tickets cost?", "5 * 4", 20),
    ("A baker has 20 rolls and sells 6. How many are left?", "20 - 6", 14),
    ("Ana reads 10 pages, then 13 more. How many pages does she read?", "10 + 13", 23),
    ("12 sweets are shared by 2 friends. How many does each get?", "12 / 2", 6),
    ("A bus has 18 riders, and 8 get off. How many stay on?", "18 - 8", 10),
    ("A spider has 8 legs. How many legs do 2 spiders have?", "8 * 2", 16),
    ("Sam picks 11 pears and Jo picks 4. How many do they pick in all?", "11 + 4", 15),
    ("A rope is 9 m long, and 2 m are cut off. How long is it now?", "9 - 2", 7),
]
rows = [{"question": text, "answer": f"{work} = {n}\n#### {n}"} for text, work, n in PROBLEMS]
task = wb.gsm8k() if USE_GSM8K else wb.gsm8k(rows)

# %% [markdown]
# `wb.gsm8k` has put the gold number in `answer`, and added a system message that asks for a
# `<think>` block and an `<answer>` block. So small a model needs to see that form once as well.

# %%
EXAMPLE = [
    {"role": "user", "content": "Tom has 3 apples and finds 2 more. How many apples has he now?"},
    {"role": "assistant", "content": "<think>3 + 2 = 5</think><answer>5</answer>"},
]
for row in task.train:
    row["messages"][1:1] = EXAMPLE
task.train[0]

# %% [markdown]
# ## Two models
#
# Sampling and learning want different things. Sampling wants a fast engine with a KV cache, and
# learning wants gradients and an optimiser. So there are two copies of the model. Both wrappers
# read and write the same keys, and nothing below this cell knows which one samples.

# %%
settings = dict(temperature=0.8, max_new_tokens=256 if USE_GSM8K else 32, seed=0)
Wrapper = {"transformers": wb.TransformersWrapper, "vllm": wb.vLLMWrapper}[BACKEND]

inference_model = Wrapper.from_pretrained(MODEL, **settings)
training_model = wb.TransformersWrapper.from_pretrained(MODEL, **settings)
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
# Draw the groups, and compare each reward with the others in its group.

# %%
batch = buffer.sample()
batch["advantage"] = wb.group_advantages(batch["reward"], group=batch["group"])
wb.show(batch, color="advantage", max_episodes=4)

# %% [markdown]
# The loss runs the *training* model over the tokens that the *inference* model sampled. That is
# sound only if both give those tokens the same probabilities, and `logprob_gap` is the largest
# difference between their log-probs. In float32 it is rounding error. On a GPU the models compute
# in 16 bits, and the importance weights, cut off at 2, correct for the larger gap.

# %%
loss = wb.GRPOLoss(training_model, importance_cap=2.0)
optimizer = torch.optim.AdamW(training_model.parameters(), lr=5e-6, weight_decay=0, fused=True)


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
for _ in range(1 if SHORT else 17):
    episodes = collector.collect()
    assert (episodes["policy_version"] == training_model.version).all()

    batch = buffer.sample()
    batch["advantage"] = wb.group_advantages(batch["reward"], group=batch["group"])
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
right.set(title="KL from the first model, nats a reply", xlabel="step")
plt.show()

# %% [markdown]
# Each printed figure is one pass through the twelve problems. The form is learned first, and right
# answers follow more slowly. A single step has only two problems, so its mean depends mostly on
# which two. These are the problems that it trains on: to know whether it has learned to solve
# others, evaluate on held-out ones.

# %%
wb.show(episodes, max_episodes=4)

# %% [markdown]
# `wb.GRPOTrainer(training_model, env, sampler=inference_model)` is this loop, with evaluation,
# checkpoints and a run folder around it.
#
# ## Things to try
#
# - Set `BACKEND = "vllm"`. *vLLM* in the manual says how to install it, on a CPU too.
# - Give `vLLMWrapper.from_pretrained` a `url=`, to sample on a `vllm serve` with GPUs of its own.
# - Take the sync out of the loop. Which line notices?
# - Set `max_age=1`, so that each batch is trained on twice. Watch `clipped` in the report.
# - Raise `coef` to 0.5. What happens to the KL, and to the form?
# - With a GPU, set `USE_GSM8K = True`, choose a larger `MODEL`, and measure it before and after
#   with `wb.evaluate(inference_model, env, task.held_out)`. Give those rows the example too.
