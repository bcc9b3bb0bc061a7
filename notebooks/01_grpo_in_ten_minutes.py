# %% [markdown]
# # GRPO in ten minutes
#
# You will sample from a real language model, look at every token that gets trained, work out GRPO's
# advantages and loss by hand, and then teach the model a skill. It takes about 5 minutes to run on
# one core.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os

import torch

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Fewer steps, for a quick check.

# %% [markdown]
# ## A model and a task
#
# The *policy* is a model with 135 million weights. It is poor at comparing numbers. We ask for
# float32, because a GPU would otherwise compute in 16 bits, which round our small updates away.

# %%
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_new_tokens=6, seed=0
)
task = wb.largest_number(held_out=128)
task.train[0]

# %% [markdown]
# The two worked examples give the model the format, so whatever it gains will be skill.
#
# A *reward* is a plain function. It names what it needs: here the reply, the row's answer, and
# whether the model stopped by itself.


# %%
def correct(response: str, answer: str, stop_reason: str) -> float:
    return float(response.strip() == answer and stop_reason == "stop")


# %% [markdown]
# ## One rollout
#
# The *env* hands out prompts. GRPO asks each prompt several times, and the replies to one prompt
# form a *group*.

# %%
env = wb.ChatEnv(task.train, group_size=8, prompts_per_batch=4)
rollout = env.append_transform(wb.Reward(correct)).rollout(policy=policy)
wb.show(rollout)

# %% [markdown]
# The highlighted tokens are the ones that the model sampled, and only they are trained. The stop
# token is among them: stopping is a choice too. Hover over a token for its id and log-prob.
#
# The 32 conversations have nearly all their tokens in common. Each distinct prefix goes through
# the model once, which is why this runs on a laptop.

# %%
batch = wb.episodes(rollout)
print(sum(len(row) for row in batch["tokens", "full"]), "tokens in the conversations")
print(policy.tokens_computed, "tokens computed")

# %% [markdown]
# ## Advantages, by hand
#
# A reward of 1 means little until you know how hard the prompt was. So GRPO compares each reply
# with the others in its group:
#
# $$A_i = \frac{r_i - \operatorname{mean}(r)}{\operatorname{std}(r)}$$

# %%
rewards = batch["reward"].view(4, 8)
advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
torch.testing.assert_close(advantages, wb.group_advantages(rewards))
advantages.round(decimals=2)

# %% [markdown]
# A rare success gets a large advantage. A group that is all right or all wrong gets zeros: it
# teaches nothing, and the trainer skips its backward pass.

# %%
batch["advantage"] = advantages.flatten()
wb.show(batch, color="advantage")

# %% [markdown]
# ## The loss, by hand
#
# Let $\rho$ be a token's probability now, divided by its probability when it was sampled. The loss
# raises $\rho$ where the advantage is positive and lowers it where it is negative, but stops
# pushing once it has moved by 20%:
#
# $$\ell = -\min\big(\rho A,\ \operatorname{clip}(\rho, 0.8, 1.2)\, A\big)$$
#
# It is averaged over each reply's tokens, and then over the replies.

# %%
tokens, masks, sampled = (batch[key, "full"] for key in ("tokens", "masks", "log_probs"))
now = policy.log_probs(tokens, masks)

losses = []
for new, old, mask, advantage in zip(now, sampled, masks, batch["advantage"], strict=True):
    ratio = (new.cpu() - old)[mask].exp()
    losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean())
by_hand = torch.stack(losses).mean()
print(f"{by_hand:.5f}")

# %% [markdown]
# It is zero, and that is right. The weights have not moved, so every ratio is 1, and a group's
# advantages add up to nothing. The *gradient* is what carries the signal. Check both against the
# library.

# %%
library = wb.GRPOLoss(policy)(batch).cpu()
weight = policy.model.model.norm.weight
(mine,), (theirs,) = torch.autograd.grad(by_hand, weight), torch.autograd.grad(library, weight)
torch.testing.assert_close(by_hand, library)
torch.testing.assert_close(mine, theirs)
assert mine.norm() > 0
del now, losses, ratio, new, by_hand, library  # They hold the graph, and its memory.

# %% [markdown]
# ## Train
#
# The trainer repeats just that: sample, compare within groups, take a step. It also measures the
# accuracy before and after, on questions that training never sees.

# %%
env = wb.ChatEnv(task.train, group_size=16, prompts_per_batch=16)
trainer = wb.GRPOTrainer(
    policy,
    env.append_transform(wb.Reward(correct)),
    eval_prompts=task.held_out,
    callbacks=[wb.Dashboard()],
    lr=8e-6,
    schedule="linear",
    decay_steps=48,
)

# %% [markdown]
# You can interrupt the next cell at any time. The trainer keeps its place, so running that cell
# again goes on from the last whole step.

# %%
run = trainer.train(steps=2 if SHORT else 48)

# %% [markdown]
# The bars are 95% intervals. With 128 questions they are wide, so trust only a clear gap.

# %%
wb.learning_curve(run)

# %% [markdown]
# One number says whether to believe a run at all. `logprob_gap` is the largest difference between
# the log-probs recorded while sampling and those computed for the loss. In float32 it is rounding.

# %%
gap = max(step["logprob_gap"] for step in run.metrics)
assert gap < 1e-3
print(f"largest gap: {gap:.1e}")
run.diagnose()

# %% [markdown]
# Here is the last step, coloured by log-prob. After a full run the model is seldom in doubt.

# %%
wb.show(run.rollout(-1)[:32], color="log_prob")

# %% [markdown]
# ## Things to try
#
# Run the notebook from the top after each change, so that you start from the untrained model.
#
# - Reward the *smallest* number instead. How long does the model resist its own prompt?
# - Set `group_size=2`, and watch the share of groups with no spread.
# - Pass `kl=0.05` to the trainer, then look at `wb.show(run.rollout(-1), color="kl")`.
# - Pass `out="runs/first"` to keep the metrics, the episodes and the model.

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(chance_of_signal)` prints an answer.
#
# **1. Which groups teach?** The model answers a question correctly with chance `p`, and each reply
# is drawn independently. Return the chance that a group of `group_size` replies has any advantage
# that is not zero.


# %%
def chance_of_signal(p, group_size):
    return ...


course.check(chance_of_signal)

# %% [markdown]
# **2. Another baseline.** `rewards` is a tensor of shape `[groups, size]`. Give each reply its
# reward less the mean reward of the *other* replies in its group. Do not divide by the spread.


# %%
def leave_one_out(rewards):
    return ...


course.check(leave_one_out)

# %% [markdown]
# **3. When does the clip let go?** Look again at the loss $\ell$ above. Given one token's `ratio`
# and `advantage`, as plain numbers, return whether the loss has any gradient for that token.


# %%
def is_pushed(ratio, advantage):
    return ...


course.check(is_pushed)

# %% [markdown]
# Next on the core path is notebook 2, *The ChatHistory contract*.
