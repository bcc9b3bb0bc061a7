# %% [markdown]
# # Write your own objective
#
# You will write a new member of the GRPO family in ten lines, see what it does to the gradient, and
# compare it with two presets over seeds. It takes about 5 minutes to run on two cores.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os

import matplotlib.pyplot as plt
import torch

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Fewer steps, for a quick check.
course.style_plots()

# %% [markdown]
# ## Three choices
#
# An objective is three plain functions. The *advantage* turns a group's rewards into a push up or
# down. The *surrogate* gives each token's loss. The *aggregation* weighs the tokens.

# %%
for name in ("grpo", "cispo", "rloo"):
    print(f"{name:6}", *list(wb.Objective.preset(name).describe().values())[:3])

# %% [markdown]
# ## A soft brake
#
# GRPO's clip is a wall: a token has its full gradient until its ratio $\rho$ reaches 1.2, and none
# after. Let us brake gently instead, with a penalty that grows with the distance moved:
#
# $$\ell = -\rho A + \frac{|A|}{2\varepsilon} (\rho - 1)^2$$


# %%
def soft_brake(log_probs, old_log_probs, advantages, mask, eps=0.2):
    ratio = (log_probs - old_log_probs).exp()
    brake = advantages.abs() * (ratio - 1) ** 2 / (2 * eps)
    return (brake - ratio * advantages) * mask


mine = wb.Objective(surrogate=soft_brake, aggregation=wb.aggregations.by_token)

# %% [markdown]
# Look at a loss before you train with it. This is how hard each surrogate pushes up a token whose
# advantage is 1, as its ratio moves.


# %%
def push(surrogate, ratios):
    log_probs = ratios.log()[None].requires_grad_()
    ones = torch.ones_like(log_probs)
    loss = surrogate(log_probs, 0 * ones, ones, ones.bool()).sum()
    return -torch.autograd.grad(loss, log_probs)[0][0]


ratios = torch.linspace(0.6, 1.5, 200)
for surrogate in (wb.surrogates.clip, wb.surrogates.cispo, soft_brake):
    plt.plot(ratios, push(surrogate, ratios), label=surrogate.__name__)
plt.axhline(0, color="grey", linewidth=0.5)
plt.gca().set(xlabel="ratio", ylabel="push on the log-prob")
plt.legend()
plt.show()

# %% [markdown]
# The brake comes to rest where the clip cuts off, and pulls back a token that has gone too far.
# At a ratio of 1 all three agree, as any policy gradient must.

# %%
torch.testing.assert_close(push(soft_brake, torch.tensor([1.0, 1.2])), torch.tensor([1.0, 0.0]))
torch.testing.assert_close(push(wb.surrogates.clip, torch.ones(1)), torch.ones(1))

# %% [markdown]
# So with one update for each batch, surrogates cannot differ: every ratio is 1. To compare them,
# split each batch in two, so that the second update sees a policy that has moved.
#
# ## Compare over seeds
#
# Every run starts from the same weights, and runs with the same seed see the same prompts.

# %%
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_new_tokens=6
)
untrained, task = policy.reference(), wb.largest_number()


def train(objective, seed):
    policy.sync(untrained)
    env = wb.ChatEnv(task.train, group_size=16, prompts_per_batch=8, seed=seed)
    env = env.append_transform(wb.Reward(task.correct))
    trainer = wb.GRPOTrainer(policy, env, objective, lr=6e-6, warmup=3, minibatches=2, seed=seed)
    return trainer.train(steps=1 if SHORT else 14, progress=False)


# %%
objectives = {"GRPO": "grpo", "CISPO": "cispo", "soft brake": mine}
runs = {name: [train(objective, seed) for seed in (0, 1)] for name, objective in objectives.items()}
wb.compare(runs)

# %% [markdown]
# The bands show the seeds. Where they overlap, you have not shown a difference, and two seeds of a
# few steps seldom do. What you can check is the mechanics: every objective began with the same
# samples, and only the clip cuts gradients off.

# %%
assert len({seeds[0].metrics[0]["reward"] for seeds in runs.values()}) == 1
clipped = {name: max(m["clipped"] for m in seeds[0].metrics) for name, seeds in runs.items()}
assert clipped["CISPO"] == 0
clipped

# %% [markdown]
# ## Things to try
#
# - Pass `passes=4` to the trainer. Ratios move further, so the surrogate matters more.
# - Write an advantage that only ever pushes up: `lambda r: wb.advantages.z_score(r).clamp(min=0)`.
#   What happens to the entropy?
# - Add seeds until the bands tell you something. How many does it take?

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(capped_push)` prints an answer.
#
# **1. From a push to a loss.** Write a surrogate whose push on a token's log-prob is
# $\min(\rho, 2)\,A$, and 0 outside the mask. Unlike the clip, it never lets go. Every argument has
# the shape `[rows, tokens]`, and so does the result. The check looks only at the gradient. It shows
# each case as the tokens' ratios, their advantages and the mask.


# %%
def capped_push(log_probs, old_log_probs, advantages, mask):
    return ...


course.check(capped_push)

# %% [markdown]
# **2. An aggregation.** `by_token` lets a reply of $n$ tokens count $n$ times as much as a reply of
# one, and `by_sequence` lets them count the same. Go between the two: a reply counts $\sqrt{n}$
# times as much, and its tokens share that equally. Turn the boolean `mask`, of shape
# `[rows, tokens]`, into weights of that shape which add up to 1.


# %%
def by_root(mask):
    return ...


course.check(by_root)

# %% [markdown]
# Next on the core path is notebook 8, *When RL goes wrong*.
