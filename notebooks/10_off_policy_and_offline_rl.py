# %% [markdown]
# # Off-policy and offline RL
#
# PPO and GRPO throw each batch away after a few steps. An *off-policy* method keeps every step in a
# replay buffer and learns from it again and again. An *offline* method goes further, and learns
# from a buffer that someone else filled, without ever acting.
#
# You will train DQN with prioritised replay on CartPole, train SAC on Pendulum and save its buffer,
# and then train IQL and CQL from that file alone. It takes about 20 minutes to read, and 70 seconds
# to run on one core.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import tempfile

import matplotlib.pyplot as plt
import torch

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
DQN_STEPS, SAC_STEPS, OFFLINE_UPDATES = (1_500, 800, 48) if SHORT else (12_000, 2_400, 2_000)
course.style_plots()

# %% [markdown]
# Two helpers serve all four methods. One takes a gradient step and lets the target networks follow.
# The other scores a policy with exploration off, on the same ten starts each time.


# %%
def learn(loss, optimizer, batch):
    losses = loss(batch)
    optimizer.zero_grad()
    losses["loss"].backward()
    optimizer.step()
    loss.update_targets()
    return losses


def score(policy, task, horizon):
    env = wb.GymEnv(task, num_envs=10)
    after = env.rollout(horizon, policy.greedy, break_when_any_done=False, seed=1000)["next"]
    first_episode = after["done"].cumsum(1) == after["done"]
    return (after["reward"] * first_episode).sum(1).mean().item()


# %% [markdown]
# ## DQN
#
# $Q(s, a)$ is the return that follows from taking $a$ in $s$ and acting well from then on. It must
# agree with its own value one step later:
#
# $$Q(s, a) \approx r + \gamma \max_{a'} Q(s', a').$$
#
# That holds for any step, whichever policy took it, which is why old data stays useful. The gap
# between the two sides is the *TD error*.

# %%
policy = wb.EpsilonGreedyPolicy(wb.MLP(4, 2), epsilon=0.2)
dqn = wb.DQNLoss(policy, gamma=0.99, tau=0.05)
steps = wb.GymEnv("CartPole-v1").rollout(100, policy, break_when_any_done=False, seed=0)

# %% [markdown]
# Two things keep the right side from chasing its own tail. Its value comes from a *target network*,
# a copy that trails behind. And in *double* Q-learning the live network chooses the action that the
# copy values, so that one network's lucky errors are not picked out by the maximum.
#
# Only `terminated` drops the next value. At a time limit the pole is still standing.

# %%
with torch.no_grad():
    q = policy.network(steps["observation"]).gather(1, steps["action"][:, None])
    after = steps["next", "observation"]
    next_q = dqn.targets["q"](after).gather(1, policy.network(after).argmax(1, keepdim=True))
    target = steps["next", "reward"] + 0.99 * next_q * ~steps["next", "terminated"]

torch.testing.assert_close(torch.nn.functional.huber_loss(q, target), dqn(steps)["loss"])

# %% [markdown]
# ### Prioritised replay
#
# Most steps hold no surprise. A prioritised buffer draws a step more often when its last TD error
# was large. That skews the data, so each sample carries a `priority_weight` that undoes part of
# the skew, and the loss applies it. Our part is one line: report the new errors.
#
# We also shrink the rewards as they leave the buffer. The Huber loss treats all errors above 1
# alike, so with values near 100 it would all but ignore the rare step at which the pole falls.

# %%
torch.manual_seed(0)
policy = wb.EpsilonGreedyPolicy(wb.MLP(4, 2), epsilon=0.2)
dqn = wb.DQNLoss(policy, gamma=0.99, tau=0.05)
buffer = wb.ReplayBuffer(
    wb.LazyTensorStorage(DQN_STEPS),
    wb.PrioritizedSampler(alpha=0.6, beta=0.4),
    batch_size=128,
    transform=lambda batch: batch.set(("next", "reward"), 0.1 * batch["next", "reward"]),
)
env = wb.GymEnv("CartPole-v1", num_envs=4)
collector = wb.Collector(
    env, policy, frames_per_batch=100, total_frames=DQN_STEPS, buffer=buffer, seed=0
)
optimizer = torch.optim.Adam(dqn.parameters(), lr=2e-3, fused=True)

scores = {}
for _ in collector:
    for _ in range(25):
        batch = buffer.sample()
        buffer.update_priority(batch["index"], learn(dqn, optimizer, batch)["td_error"])
    if collector.frames % 1_500 == 0:
        scores[collector.frames] = score(policy, "CartPole-v1", 500)

# %% [markdown]
# On the left is the score; 500 is the most. Expect it to jump about: a small change in $Q$ can flip
# the best action in many states. On the right is every step in the buffer. The high priorities
# gather where the pole is about to fall, which is where values change fastest.

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
left.plot(list(scores), list(scores.values()), marker=".")
left.set(title="DQN on CartPole", xlabel="env steps", ylabel="greedy return", ylim=(0, 510))
priorities, order = buffer.priorities.sort()
angle, spin = buffer[order]["observation"][:, 2:].T
dots = right.scatter(angle, spin, c=priorities.clamp(min=0.001), s=4, norm="log", cmap="cool")
right.set(title="What gets replayed", xlabel="pole angle", ylabel="angular velocity")
plt.colorbar(dots, label="priority")
plt.show()

# %% [markdown]
# ## SAC
#
# Pendulum asks for a torque between −2 and 2, to swing a rod up and hold it there. Flailing scores
# about −1200 and good control about −150. There are now too many actions to take a maximum over, so
# an *actor* learns to find the good ones, by minimising
#
# $$\alpha \log \pi(a \mid s) - \min(Q_1, Q_2)(s, a).$$
#
# The first term pays it to stay random, with a price $\alpha$ that tunes itself. The minimum of two
# critics guards against the errors that the actor would otherwise seek out.


# %%
def networks():
    actor = wb.TanhNormalPolicy(wb.MLP(3, 2), low=-2, high=2)  # A mean and a log deviation.
    return actor, [wb.MLP(3 + 1, 1) for _ in range(2)]


PACE = {"gamma": 0.97, "tau": 0.03}
torch.manual_seed(0)
sac = wb.SACLoss(*networks(), **PACE)
buffer = wb.ReplayBuffer(wb.LazyTensorStorage(SAC_STEPS), batch_size=128)
env = wb.GymEnv("Pendulum-v1", num_envs=4)
collector = wb.Collector(
    env, sac.policy, frames_per_batch=100, total_frames=SAC_STEPS, buffer=buffer, seed=0
)
optimizer = torch.optim.Adam(sac.parameters(), lr=3e-3, fused=True)

# %% [markdown]
# The loop is DQN's. One optimiser serves the actor, the critics and $\alpha$, because each named
# loss reaches only its own network.

# %%
scores, alphas = {}, {}
for _ in collector:
    for _ in range(100):
        losses = learn(sac, optimizer, buffer.sample())
    alphas[collector.frames] = losses["alpha"].item()
    if collector.frames % 400 == 0:
        scores[collector.frames] = score(sac.policy, "Pendulum-v1", 200)

{name: round(value.mean().item(), 3) for name, value in losses.items()}

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
left.plot(list(scores), list(scores.values()), marker=".")
left.set(title="SAC on Pendulum", xlabel="env steps", ylabel="greedy return")
right.plot(list(alphas), list(alphas.values()))
right.set(title="The price of entropy", xlabel="env steps", ylabel="α", ylim=(0, None))
plt.show()

# %% [markdown]
# ## Offline: learning from a file
#
# We save the buffer and load it into a new one, as a colleague would. It holds everything that SAC
# did, from its first flailing on, so its average episode is poor. Can a method that only reads
# these steps do better than they did?

# %%
with tempfile.TemporaryDirectory() as folder:
    buffer.save(folder)
    data = wb.ReplayBuffer(wb.LazyTensorStorage(SAC_STEPS), batch_size=128).load(folder)

outcomes = data[:]["next"]
data_return = (outcomes["reward"].sum() / outcomes["done"].sum()).item()
print(f"{len(data):,} steps, with a mean return of {data_return:.0f}")

# %% [markdown]
# The danger is that a critic can overrate an action that the data does not hold. Online, the actor
# tries that action and the critic is corrected. Offline, nothing corrects it. There are two cures.
#
# - **CQL** is SAC with a penalty that pushes down the value of all actions, and pushes up the value
#   of those in the data.
# - **IQL** never asks about other actions. It learns a value $V(s)$ near the top of the data's
#   $Q(s, a)$, and imitates the data with weights $\exp(\beta (Q - V))$.
#
# With $\beta = 0$, IQL imitates good and bad steps alike. That is *behaviour cloning*, or
# supervised fine-tuning by another name, and it is the method to beat.

# %%
methods = {
    "behaviour cloning": wb.IQLLoss(*networks(), wb.MLP(3, 1), beta=0.0, **PACE),
    "IQL": wb.IQLLoss(*networks(), wb.MLP(3, 1), beta=3.0, **PACE),
    "CQL": wb.CQLLoss(*networks(), samples=2, **PACE),
}

batch, cloning = data.sample(), methods["behaviour cloning"]
likelihood = cloning.policy.distribution(batch["observation"]).log_prob(batch["action"])
torch.testing.assert_close(-likelihood.mean(), cloning(batch)["loss_actor"])

# %% [markdown]
# There is no collector here, and the env appears only to score the result. So an offline method is
# no more than a source of batches and an update, which is what `wb.Loop` trains. It is the loop
# behind `GRPOTrainer`, and gives any algorithm a run folder, resuming, clean interrupts and a live
# dashboard. The algorithm says what a checkpoint must hold, and the loop restores it in place.


# %%
class Offline:
    def __init__(self, loss):
        self.loss = loss
        self.optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3, fused=True)

    def update(self, batch):
        losses = learn(self.loss, self.optimizer, batch)
        return {name: value for name, value in losses.items() if name.startswith("loss_")}

    def evaluate(self):
        return {"return": score(self.loss.policy, "Pendulum-v1", 200)}

    def state_dict(self):
        return {"loss": self.loss, "optimizer": self.optimizer, "data": data}

    def load_state_dict(self, state):
        pass


# %%
runs = {}
for name, loss in methods.items():
    algorithm = Offline(loss)
    loop = wb.Loop(
        lambda step: data.sample(),
        algorithm,
        callbacks=[wb.Dashboard()] if name == "IQL" else [],
        evaluate=algorithm.evaluate,
        eval_every=OFFLINE_UPDATES // 8,
    )
    runs[name] = loop.train(OFFLINE_UPDATES, progress=False)

# %%
_, ax = plt.subplots(figsize=(8, 3.4), layout="constrained")
for name, run in runs.items():
    curve = {0: run.summary["before"]["return"]}
    curve |= {row["step"]: row["return"] for row in run.metrics if "return" in row}
    ax.plot(list(curve), list(curve.values()), marker=".", label=name)
    print(f"{name}: {run.summary['after']['return']:.0f}")
ax.axhline(data_return, color="0.5", linestyle="--", label="the data's mean")
ax.axhline(scores[SAC_STEPS], color="0.5", linestyle=":", label="SAC at its end")
ax.set(xlabel="updates", ylabel="greedy return")
ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# A pendulum's state is two numbers, so we can draw each whole policy. The rod is upright in the
# middle. A good policy pushes along with the swing near the bottom (the left and right edges), to
# gain energy, and brakes as it nears the top.

# %%
angle, speed = torch.meshgrid(
    torch.linspace(-torch.pi, torch.pi, 101), torch.linspace(-8, 8, 101), indexing="xy"
)
states = torch.stack([angle.cos(), angle.sin(), speed], -1)
figure, axes = plt.subplots(1, 4, figsize=(11, 2.8), sharey=True, layout="constrained")
for ax, (name, loss) in zip(axes, ({"SAC": sac} | methods).items(), strict=True):
    torque = loss.policy.best(states).squeeze(-1).detach()
    image = ax.pcolormesh(angle, speed, torque, cmap="coolwarm", vmin=-2, vmax=2)
    ax.set(title=name, xlabel="angle")
axes[0].set(ylabel="angular velocity")
figure.colorbar(image, ax=axes, label="torque")
plt.show()

# %% [markdown]
# ## Things to try
#
# - Set the sampler's `alpha` to 0, which is uniform replay, and pass `double=False` to DQN. Use a
#   few seeds before you believe a difference.
# - Add plain `wb.SACLoss` to `methods`. This buffer covers most states and actions, so it may do
#   well. Then keep only the last 800 steps, where the policy had settled, and compare again.
# - Fill the buffer with random actions (`policy=None`). What can cloning do now? And IQL?
# - Swap SAC for `wb.TD3Loss` with a `wb.DeterministicPolicy`, or for `wb.REDQLoss` with ten critics
#   and more updates to each step. The loop stays as it is.
