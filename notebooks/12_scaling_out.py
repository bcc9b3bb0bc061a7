# %% [markdown]
# # Scaling out
#
# You will move sampling into a Ray worker, train while it samples, see what stale episodes look
# like, and kill the worker in mid-run. It takes about 5 minutes to run on two cores. It needs the
# `ray` extra.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym,ray] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym,ray]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import signal

import matplotlib.pyplot as plt
import ray
import torch

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Fewer steps, for a quick check.
STEPS = 3 if SHORT else 32
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
course.style_plots()

# %% [markdown]
# ## Recipes, not objects
#
# A worker is another process, perhaps on another machine. So it is given two functions, and builds
# its own env and its own model. The task is that of *GRPO in ten minutes*.

# %%
task = wb.largest_number(held_out=16 if SHORT else 128)


def make_env():
    env = wb.ChatEnv(task.train, group_size=16, prompts_per_batch=4 if SHORT else 16)
    return env.append_transform(wb.Reward(task.correct))


def make_sampler():
    return wb.TransformersWrapper.from_pretrained(MODEL, dtype="float32")  # Or wb.vLLMWrapper.


# %% [markdown]
# `start_ray()` starts a private Ray that listens only on 127.0.0.1. With an address, it joins a
# cluster instead. The worker loads its model while this process loads the one to train.

# %%
wb.start_ray()
workers = wb.RolloutWorkers(make_env, make_sampler, count=1)
policy = wb.TransformersWrapper.from_pretrained(MODEL, dtype="float32", max_new_tokens=6)
torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # Leave the worker a core.

# %% [markdown]
# `collect` sends the policy's weights and the next prompts, and returns scored episodes. It takes
# the place of `wb.episodes(env.rollout(policy=policy))` in a loop of your own.

# %%
batch = workers.collect(policy)
wb.show(batch[:8])

# %% [markdown]
# ## Sample while you train
#
# When the two take turns, each is idle while the other works. With `max_staleness=1`, the worker
# starts on the next batch as soon as it has handed one over:
#
# | Step | The trainer updates | on episodes from | Meanwhile, the worker samples with |
# |---|---|---|---|
# | 1 | version 0 | version 0 | version 0 |
# | 2 | version 1 | version 0 | version 1 |
# | 3 | version 2 | version 1 | version 2 |
#
# It gets no more work until the trainer takes that batch, so it can never run further ahead.
#
# Two callbacks meddle with the run. One scores a batch that is waiting to be trained on, with the
# weights that will train on it. The other kills the worker, so expect a message from Ray about it.
# It does so by process id, which is right only on this machine: leave `kill` out on a cluster.

# %%
stale = []


def look(run):
    if len(run.metrics) == max(1, STEPS // 4):
        stale.append(workers.ahead()[0].copy())
        wb.score(stale[0], policy, "trainer_log_probs")


def kill(run):
    if len(run.metrics) == STEPS // 2:
        os.kill(workers.pids[0], getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has none.


# %%
trainer = wb.AsyncGRPOTrainer(
    policy,
    workers,
    max_staleness=1,
    eval_prompts=task.held_out,
    callbacks=[look, kill],
    lr=8e-6,
    warmup=STEPS // 6,
    schedule="linear",
    decay_steps=STEPS,
)
run = trainer.train(STEPS, progress=False)
workers.close()
print(run)
wb.learning_curve(run)

# %% [markdown]
# ## What the kill cost
#
# Time, and nothing else. A batch's prompts and group ids are fixed before it is sampled, so the
# new worker made the lost batch again. Every group was trained on once.

# %%
steps = run.to_pandas()
print(steps[["staleness", "restarts", "reward"]].loc[STEPS // 2 : STEPS // 2 + 3].round(2))

groups = torch.cat([run.rollout(step)["group"] for step in run.rollout_steps if step > STEPS // 2])
assert torch.equal(groups, groups[0] + torch.arange(len(groups)) // 16)
assert steps["restarts"].sum() == 1 and steps["staleness"].max() == 1

# %% [markdown]
# The bars show where the trainer's time went, and the line shows how long the worker took over the
# same batch. The trainer waits for a whole batch only in the first step and after the kill. In the
# others, it mostly just sends the weights.

# %%
print(steps[["seconds", "seconds/sample", "seconds_in_worker"]].median().round(2).to_dict())
training = steps["seconds"] - steps["seconds/sample"]
_, axes = plt.subplots(figsize=(8, 3), layout="constrained")
axes.bar(steps.index, training, label="trainer: training")
axes.bar(steps.index, steps["seconds/sample"], bottom=training, label="trainer: sending, waiting")
axes.plot(steps["seconds_in_worker"], ".-", color="C2", label="worker: sampling")
axes.set(xlabel="step", ylabel="seconds")
axes.legend(frameon=False)
plt.show()

# %% [markdown]
# ## What staleness costs
#
# The episodes come from a policy $\mu$ that is one step behind the trainer's $\pi$. So each token's
# loss is weighted by how much likelier it has become, up to a cap:
#
# $$w = \min\left(\frac{\pi(\text{token})}{\mu(\text{token})},\ 2\right)$$
#
# With no weights, the gradient would be that of the old policy. With no cap, one rare token could
# outweigh the batch. Here are the ratios of the batch that `look` kept.

# %%
now, then, mask = (
    torch.cat(stale[0][key, "full"]) for key in ("trainer_log_probs", "log_probs", "masks")
)
ratios = (now - then)[mask].exp()
print(f"mean {ratios.mean():.2f}; {(ratios > 2).float().mean():.1%} of the tokens are capped")

_, axes = plt.subplots(figsize=(6, 2.6), layout="constrained")
axes.hist(ratios.numpy(), bins=50, range=(0, max(2.5, ratios.max().item())), log=True)
axes.axvline(2, color="grey", linestyle="--", label="the cap")
axes.set(xlabel="π / μ", ylabel="tokens")
axes.legend(frameon=False)
plt.show()

# %% [markdown]
# ## A model in the env, in a process of its own
#
# A reward model or a reference may not fit beside the policy. `RayTransform` builds any transform
# in an actor, which could be on another GPU. Here the untrained model measures how far training has
# moved the policy, in nats an episode.

# %%
reference = wb.RayTransform(lambda: wb.KLRewardTransform(make_sampler(), coef=0))
env = wb.ChatEnv(task.held_out, group_size=8, prompts_per_batch=4)
env = wb.TransformedEnv(env, wb.Reward(task.correct), reference, concurrent=True)
batch = wb.episodes(env.rollout(policy=policy))
print(f"KL from the untrained model: {batch['rewards', 'kl'].mean():.2f}")
env.graph

# %% [markdown]
# ## A buffer that processes share
#
# `RayReplayBuffer` has the interface of `ReplayBuffer`. Hand it to any Ray task or actor, and that
# reaches the same items.

# %%
buffer = wb.RayReplayBuffer(wb.RaggedTokenStorage(1024), wb.GroupSampler(), batch_size=16)
buffer.extend(batch)
print(buffer, buffer.sample()["group"], sep="\n")

# %% [markdown]
# This ends every actor. So does the end of the process.

# %%
ray.shutdown()

# %% [markdown]
# ## Things to try
#
# Run the notebook from the top after each change, and take out the `assert` on the staleness.
#
# - Set `max_staleness=0`, and drop `look`, as nothing is sampled ahead. What happens to the orange
#   bars?
# - With more cores, set `count=2`. The workers split each batch. Then set `max_staleness=2` too,
#   and they take a batch each. How much wider do the ratios spread?
# - Triple the learning rate. What share of the tokens is capped then?
# - See *Scaling out* in the manual for one GPU, several GPUs and a cluster.
