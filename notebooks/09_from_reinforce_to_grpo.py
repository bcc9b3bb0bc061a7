# %% [markdown]
# # From REINFORCE to GRPO
#
# GRPO is three small changes away from the oldest policy-gradient method. Here we make them one at
# a time on CartPole, where a run takes seconds: add a baseline, add clipping, and then replace the
# critic by the mean of a group.
#
# You will learn what each change is for, and end with a loss function that trains a language model
# with no line altered. It takes about 20 minutes to read, and 2 minutes to run on one core. Only
# the last part loads a model.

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

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
ROUNDS, SEEDS = (2, [0, 1]) if SHORT else (30, [0, 1, 2, 3, 4])
EPISODES, HORIZON, GAMMA = 16, 200, 0.99
course.style_plots()

# %% [markdown]
# ## A batch of episodes
#
# A cart moves left or right under a pole, and earns 1 for each step until the pole falls. We stop
# an episode after 200 steps, so 200 is the best return. The policy is a small network that turns
# four numbers into the logits of two actions, as a language model turns text into those of tokens.

# %%
env = wb.GymEnv("CartPole-v1", num_envs=EPISODES, max_episode_steps=HORIZON)


def make_policy():
    return wb.CategoricalPolicy(wb.MLP(4, 2, hidden=(32, 32), activation=torch.nn.Tanh))


# %% [markdown]
# We run 16 carts side by side. A cart that falls starts again, but we want only its first episode,
# so a mask marks the steps that count. The batch is `[episodes, time]` with a ragged mask: just the
# shape of a batch of replies.


# %%
def collect(policy):
    batch = env.rollout(HORIZON, policy, break_when_any_done=False)
    done = batch["next", "done"].squeeze(-1).long()
    batch["valid"] = done.cumsum(1) - done == 0
    return batch[:, : int(batch["valid"].sum(1).max())].clone()


def rewards_of(batch):
    return batch["next", "reward"].squeeze(-1) * batch["valid"]


torch.manual_seed(0)
env.set_seed(0)
policy = make_policy()
batch = collect(policy)
rewards_of(batch).sum(1)

# %% [markdown]
# ## REINFORCE
#
# Make each action more likely in proportion to what followed it. With $G_t$ the discounted return
# from step $t$ on, the loss is
#
# $$-G_t \log \pi(a_t \mid s_t).$$
#
# The number that multiplies the log-probability is called the *advantage*. Every method below is a
# choice of advantage and a choice of loss.


# %%
def returns_to_go(batch, critic=None):
    returns = rewards_of(batch)
    for t in reversed(range(returns.shape[1] - 1)):
        returns[:, t] += GAMMA * returns[:, t + 1]
    return returns


def reinforce_loss(log_probs, old_log_probs, advantages, mask):
    return (-advantages * log_probs)[mask].mean()


def log_probs_of(policy, batch):
    return policy.distribution(batch["observation"]).log_prob(batch["action"])


def by_hand(loss, policy, batch, advantages):
    return loss(log_probs_of(policy, batch), batch["log_prob"], advantages, batch["valid"])


# %% [markdown]
# The library's `ReinforceLoss` is the same thing.

# %%
library = wb.ReinforceLoss(policy, gamma=GAMMA)
torch.testing.assert_close(
    by_hand(reinforce_loss, policy, batch, returns_to_go(batch)),
    library(library.with_advantages(batch))["loss"],
)

# %% [markdown]
# Look at the advantages, one row an episode. They are all positive. *Every* action is pushed up,
# even the one that dropped the pole, and the policy improves only because good actions are pushed
# a little harder. Most of the gradient is noise that must cancel.


# %%
def draw(advantages, title):
    shown = advantages.expand(batch.shape).masked_fill(~batch["valid"], torch.nan)
    shown = shown[batch["valid"].sum(1).argsort(descending=True)]
    limit = shown.nan_to_num().abs().max()
    _, ax = plt.subplots(figsize=(7, 2.6), layout="constrained")
    image = ax.imshow(shown, cmap="coolwarm_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.set(title=title, xlabel="step", ylabel="episode", yticks=[])
    plt.colorbar(image, label="advantage")
    plt.show()


draw(returns_to_go(batch), "REINFORCE: the return to go")

# %% [markdown]
# One loop will train all four methods. It collects a batch, works out the advantages once, and
# takes one or more gradient steps. The critic comes in the next section.


# %%
def train(seed, advantage, loss, passes=1, with_critic=False):
    torch.manual_seed(seed)
    env.set_seed(seed)
    policy, critic = make_policy(), wb.MLP(4, 1) if with_critic else None
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-3)
    curve = []
    for _ in range(ROUNDS):
        batch = collect(policy)
        curve.append(rewards_of(batch).sum(1).mean())
        advantages = advantage(batch, critic)
        for _ in range(passes):
            optimizer.zero_grad()
            by_hand(loss, policy, batch, advantages).backward()
            optimizer.step()
        if with_critic:
            fit(critic, batch)
    return torch.stack(curve)


# %% [markdown]
# One run of an RL method says little, so each gets several seeds. Thin lines are the runs, and the
# thick line is their mean.

# %%
curves = {}


def experiment(name, **method):
    curves[name] = torch.stack([train(seed, **method) for seed in SEEDS])
    _, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for number, (label, runs) in enumerate(curves.items()):
        ax.plot(runs.T, color=f"C{number}", alpha=0.35 if label == name else 0, linewidth=1)
        ax.plot(runs.mean(0), color=f"C{number}", linewidth=2.5, label=label)
    ax.set(xlabel=f"batches of {EPISODES} episodes", ylabel="mean return", ylim=(0, HORIZON + 5))
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


experiment("REINFORCE", advantage=returns_to_go, loss=reinforce_loss)

# %% [markdown]
# ## Add a baseline
#
# Subtract from $G_t$ any number that does not depend on the action, and the gradient's expected
# value stays the same, because the probabilities of all actions sum to 1. Its noise does change. A
# good baseline is the return that one would expect from that state, $V(s_t)$, and a second network,
# the *critic*, learns it by regression.


# %%
def fit(critic, batch):
    observations, returns = batch["observation"][batch["valid"]], returns_to_go(batch)
    optimizer = torch.optim.Adam(critic.parameters(), lr=1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        (critic(observations).squeeze(-1) - returns[batch["valid"]]).square().mean().backward()
        optimizer.step()


@torch.no_grad()
def above_the_critic(batch, critic):
    return returns_to_go(batch) - critic(batch["observation"]).squeeze(-1)


# %% [markdown]
# Now an advantage means "better or worse than expected", and the steps that lead to a fall are
# pushed down.

# %%
critic = wb.MLP(4, 1)
fit(critic, batch)
draw(above_the_critic(batch, critic), "With a baseline: the return less the critic's estimate")

# %%
experiment("+ baseline", advantage=above_the_critic, loss=reinforce_loss, with_critic=True)

# %% [markdown]
# ## Add clipping
#
# Episodes cost more than gradient steps, so we would like several steps on each batch. But after
# the first, the batch comes from an older policy. PPO weights each action by the ratio
# $\rho = \pi / \pi_\text{old}$, and stops rewarding a change once the ratio has moved by 20%:
#
# $$-\min\big(\rho A,\ \operatorname{clip}(\rho, 0.8, 1.2)\, A\big).$$


# %%
def clipped(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def ppo_loss(log_probs, old_log_probs, advantages, mask):
    return clipped(log_probs, old_log_probs, advantages)[mask].mean()


# %% [markdown]
# Where a line is flat there is no gradient. A good action gains nothing past 1.2, and a bad one
# nothing below 0.8. A move in the *wrong* direction is never clipped, so it can always be undone.

# %%
ratio = torch.linspace(0.5, 1.5, 101)
_, ax = plt.subplots(figsize=(5, 2.8), layout="constrained")
ax.axvspan(0.8, 1.2, color="#8882")
for advantage, label in ((1.0, "a good action, A = 1"), (-1.0, "a bad action, A = −1")):
    ax.plot(ratio, clipped(ratio.log(), 0.0, advantage), label=label)
ax.set(xlabel="ratio of new to old probability", ylabel="loss")
ax.legend(frameon=False)
plt.show()

# %% [markdown]
# That is the actor's part of `PPOLoss`. We check it with another policy than the one that acted, so
# that some ratios are out of bounds, and then train with eight steps on each batch.

# %%
moved = make_policy()
moved.network.layers[-1].bias.data += torch.tensor([0.5, -0.5])
batch["advantage"], batch["value_target"] = above_the_critic(batch, critic), returns_to_go(batch)
losses = wb.PPOLoss(moved, critic)(batch)
assert losses["clipped"] > 0
torch.testing.assert_close(
    by_hand(ppo_loss, moved, batch, batch["advantage"]), losses["loss_actor"]
)

# %%
experiment(
    "+ clipping (PPO)", advantage=above_the_critic, loss=ppo_loss, passes=8, with_critic=True
)

# %% [markdown]
# ## Replace the critic by a group
#
# For a language model, a critic is a second large network to store and train. GRPO does without:
# it samples a *group* of replies to one prompt, and their mean reward is the baseline. Dividing by
# their deviation gives every prompt the same say.
#
# Every CartPole episode starts from almost the same state, so our 16 episodes are one group for one
# prompt. Each gets a single advantage, which all of its steps share.


# %%
def above_the_group(batch, critic=None):
    totals = rewards_of(batch).sum(1, keepdim=True)
    return (totals - totals.mean()) / (totals.std() + 1e-6)


group = rewards_of(batch).sum(1)[None]  # [groups, size]
torch.testing.assert_close(above_the_group(batch), wb.group_advantages(group).T)
draw(above_the_group(batch), "GRPO: the episode's return against its group's")

# %% [markdown]
# The rows are flat: GRPO cannot say *which* step went wrong, only which episode. That is the price
# of having no critic. It also averages within each episode first, so that a long one and a short
# one count the same.


# %%
def grpo_loss(log_probs, old_log_probs, advantages, mask):
    losses = clipped(log_probs, old_log_probs, advantages) * mask
    return (losses.sum(1) / mask.sum(1)).mean()


experiment("group baseline (GRPO)", advantage=above_the_group, loss=grpo_loss, passes=8)

# %% [markdown]
# Once every episode reaches 200, the group has no spread and all advantages are 0. A prompt that a
# language model always gets right, or always wrong, teaches it nothing for the same reason.

# %%
for name, runs in curves.items():
    last = runs[:, -5:].mean(1)
    print(f"{name:22} last five batches: {last.mean():3.0f} ({last.min():.0f} to {last.max():.0f})")

# %% [markdown]
# ## The same loss, on a language model
#
# In the library, the clipping is `wb.surrogates.clip` and the averaging is
# `wb.aggregations.by_sequence`. They know nothing about carts or tokens.

# %%
inputs = log_probs_of(moved, batch), batch["log_prob"], above_the_group(batch), batch["valid"]
weights = wb.aggregations.by_sequence(batch["valid"])
torch.testing.assert_close(grpo_loss(*inputs), (weights * wb.surrogates.clip(*inputs)).sum())

# %% [markdown]
# | CartPole | Language model |
# |---|---|
# | the start state | the prompt |
# | an action | a token |
# | an episode | a reply |
# | its return | its reward |
# | the `valid` mask | the tokens that the policy sampled |
#
# Here is a group of eight replies to one prompt, with a reward for being brief.

# %%
model = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype="float32",  # A GPU would compute in 16 bits, whose rounding blurs the checks below.
    max_new_tokens=24,
    seed=0,
)


def brevity(response: str) -> float:
    return -len(response)


chat = wb.ChatEnv(["What is the capital of France?"], group_size=8, prompts_per_batch=1)
replies = wb.episodes(chat.append_transform(wb.Reward(brevity)).rollout(policy=model))
replies["advantage"] = wb.group_advantages(replies["reward"], group=replies["group"])
wb.show(replies, color="advantage")

# %% [markdown]
# We pad the replies to `[rows, tokens]` and hand them to the function that balanced the pole. It
# gives the loss that `GRPOTrainer` minimises, and the same gradient.

# %%
tokens, masks, old = (list(replies[key, "full"]) for key in ("tokens", "masks", "log_probs"))


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


new = padded(model.log_probs(tokens, masks)).cpu()
ours = grpo_loss(new, padded(old), replies["advantage"][:, None], padded(masks))
theirs = wb.GRPOLoss(model)(replies).cpu()
torch.testing.assert_close(ours, theirs)

embedding = model.model.get_input_embeddings().weight
gradient, expected = (torch.autograd.grad(loss, embedding)[0] for loss in (ours, theirs))
assert gradient.norm() > 0 and (gradient - expected).norm() < 1e-3 * gradient.norm()
print(f"gradient norm by hand {gradient.norm():.4f}, and from GRPOLoss {expected.norm():.4f}")

# %% [markdown]
# ## Things to try
#
# - Take eight passes with `reinforce_loss`, which has no clipping. Then take thirty passes with
#   each loss. Look at the worst seed, not only the mean.
# - Set `EPISODES` to 4, and then to 2. Which suffers more, the critic or the group?
# - Leave the deviation out of `above_the_group`, and divide by `HORIZON` in `grpo_loss` in place of
#   each episode's length. That is Dr. GRPO.
# - Pay the whole return at an episode's last step, as a reward function does for a reply. Which
#   methods notice?

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(mean_and_variance)` prints an answer.
#
# **1. What does a baseline buy?** An episode has one step. The policy goes right with chance `p`,
# and the two actions return `left` and `right`. The gradient of $\log \pi$ with respect to the
# policy's one logit is $1 - p$ after going right, and $-p$ after going left. From one episode,
# REINFORCE estimates the gradient as that number times the return less the `baseline`. Return the
# exact mean and variance of this estimate.


# %%
def mean_and_variance(p, left, right, baseline):
    return ...


course.check(mean_and_variance)

# %% [markdown]
# **2. Which step dropped the pole?** A critic can judge a step without waiting for the end. Take
# the step's reward, add what the next state is worth, discounted by `gamma`, and compare that with
# what the step's own state was worth. `rewards` and `values` are tensors with one entry for each
# step of an episode that ends in a fall. Return these advantages.


# %%
def one_step(rewards, values, gamma):
    return ...


course.check(one_step)

# %% [markdown]
# Next on the core path is notebook 13, *Games and credit*.
