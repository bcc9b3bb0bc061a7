# %% [markdown]
# # Envs and transforms
#
# You will write an env in two methods, check it against its specs, wrap it in transforms, and reset
# it *through* those transforms to a state of your choice. Then you will run several copies at once
# and collect batches from them. A `ChatEnv` is built on the same interface, so all of this carries
# over to language models. It takes about 15 minutes to read, and 20 seconds to run on one core.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
STEPS = 60 if SHORT else 200
course.style_plots()

# %% [markdown]
# ## An env is two methods
#
# Our env is a room with a heater. Each step, the room loses a tenth of its lead over the 5 °C
# outside, and gains a degree for each kilowatt. The reward is highest at 20 °C, and the episode
# is over if the room passes 30 °C.
#
# `_reset` gives the first observation, and `_step` gives what an action leads to. Both speak in
# TensorDicts. The *specs* say what the values may be; they are optional.


# %%
class Room(wb.EnvBase):
    observation_spec = wb.Composite(observation=wb.Bounded(0, 35, shape=1))  # °C
    action_spec = wb.Bounded(0, 4, shape=1)  # kW

    def _reset(self, td):
        if td is not None and "observation" in td:  # The caller chose where to start.
            self.celsius = td["observation"]
        else:
            self.celsius = 5 + 10 * torch.rand(1, generator=self.generator)
        return TensorDict(observation=self.celsius)

    def _step(self, td):
        self.celsius = self.celsius + 0.1 * (5 - self.celsius) + td["action"]
        reward = -(self.celsius - 20).abs()
        return TensorDict(observation=self.celsius, reward=reward, terminated=self.celsius > 30)


# %% [markdown]
# A policy is any function from TensorDict to TensorDict. This one is a thermostat.


# %%
def thermostat(td):
    return td.set("action", torch.where(td["observation"] < 20, 3.0, 0.0))


# %% [markdown]
# Here is a rollout by hand. `step` writes the outcome under `"next"`, so one record holds a whole
# transition. `step_mdp` then moves `"next"` to the root, ready for the following step.

# %%
room = Room()
td, records = room.reset(seed=0), []
for _ in range(30):
    td = room.step(thermostat(td))
    records.append(td)
    td = wb.step_mdp(td)
by_hand = torch.stack(records)

# %% [markdown]
# `rollout` is that loop in one line.

# %%
rollout = room.rollout(30, thermostat, seed=0)
assert (rollout == by_hand).all()

plt.plot(rollout["observation"], label="thermostat")
plt.plot(room.rollout(30, seed=0)["observation"], label="random actions (no policy)")
plt.axhline(20, color="grey", linestyle=":")
plt.gca().set(xlabel="step", ylabel="°C")
plt.legend()
plt.show()

# %% [markdown]
# ## Specs catch mistakes early
#
# `check_env_specs` runs the env and compares every value with its spec. `Room` passes. This copy
# reports in Fahrenheit after a step, and in the wrong precision; the check says exactly where.


# %%
class SloppyRoom(Room):
    def _step(self, td):
        out = super()._step(td)
        return out.set("observation", out["observation"].double() * 1.8 + 32)


wb.check_env_specs(Room(), seed=0)
try:
    wb.check_env_specs(SloppyRoom(), seed=0)
except ValueError as error:
    print(error)

# %% [markdown]
# ## A transform runs both ways
#
# Say the people who use this env think in Fahrenheit. We leave the room alone and put a transform
# in front of it. A transform declares the keys that it reads and writes. `forward` changes what
# comes out of the env, and `inverse` changes what goes in.


# %%
class Fahrenheit(wb.Transform):
    in_keys = out_keys = ("observation",)

    def forward(self, td):
        td["observation"] = td["observation"] * 1.8 + 32

    def inverse(self, td):
        td["observation"] = (td["observation"] - 32) / 1.8

    def transform_observation_spec(self, spec):
        spec["observation"] = wb.Bounded(32, 95, shape=1)
        return spec


# %% [markdown]
# The inverse also applies to what goes into `reset`. Ask for 50 °F, and the room starts at 10 °C.

# %%
env = Room().append_transform(Fahrenheit())
start = env.reset(TensorDict(observation=torch.tensor([50.0])))
print(f"outside: {start['observation'].item():.0f} °F, inside: {env.celsius.item():.0f} °C")
assert torch.isclose(env.celsius, torch.tensor(10.0))

# %% [markdown]
# When it is only a pair of functions, there is a one-liner.

# %%
short = Room().append_transform(
    wb.FunctionTransform(lambda c: c * 1.8 + 32, inverse=lambda f: (f - 32) / 1.8)
)
assert (short.rollout(10, seed=1) == env.rollout(10, seed=1)).all()

# %% [markdown]
# ## A chain of them
#
# A network likes inputs near zero and actions from -1 to 1. We also want a time limit and a
# running total of the reward. Transforms run forward in the order of appending, and their
# inverses run last to first. The specs follow along.


# %%
def make_env():
    return wb.TransformedEnv(
        Room(),
        Fahrenheit(),
        wb.ObservationNorm(loc=68, scale=18),
        wb.ActionScaling(-1, 1),
        wb.StepCounter(25),
        wb.RewardSum(),
    )


env = make_env()
wb.check_env_specs(env, seed=0)
print(env.observation_spec["observation"], env.action_spec, sep="\n")

# %% [markdown]
# The env draws itself. An arrow means that one transform must wait for another: here, only the
# two that share `"observation"`. The next tutorial runs the independent ones at the same time.

# %%
env

# %% [markdown]
# Now reset through both inverses. An outer 0 is 68 °F, which is 20 °C. We start from several
# states, and let a controller that knows only the outer units take over.


# %%
def controller(td):
    return td.set("action", (-0.25 - 2 * td["observation"]).clamp(-1, 1))


for outer in (-1.5, -0.75, 0.0, 0.75):
    start = env.reset(TensorDict(observation=torch.tensor([outer])))
    celsius = env.celsius.item()
    assert abs(celsius - (20 + 10 * outer)) < 1e-4
    plt.plot(env.rollout(12, controller, start=start)["observation"], label=f"{celsius:.1f} °C")
plt.gca().set(xlabel="step", ylabel="outer observation")
plt.legend(title="the room starts at", ncols=2)
plt.show()

# %% [markdown]
# ## Terminated is not truncated
#
# An episode is *terminated* when the task itself ends, and *truncated* when a limit cuts it short.
# `"done"` is either. A value estimate must look past a truncation, but not past a termination, so
# the two are kept apart.
#
# `SerialEnv` steps several envs as one batch. With `break_when_any_done=False`, each row resets
# on its own as it ends. The three rooms below get a fixed heater setting each.


# %%
def fixed(td):
    return td.set("action", torch.tensor([[-0.5], [0.4], [1.0]]))


batch = wb.SerialEnv(3, make_env).rollout(60, fixed, break_when_any_done=False, seed=0)
outcome = batch["next"]
plt.plot(outcome["observation"][..., 0].T)
for flag, marker in (("terminated", "x"), ("truncated", "o")):
    rows, steps = outcome[flag][..., 0].nonzero().T
    plt.plot(steps, outcome["observation"][rows, steps], marker, color="grey", label=flag)
plt.gca().set(xlabel="step", ylabel="outer observation", ylim=(-2.1, 1.4))
plt.legend(ncols=2, loc="lower right")
plt.show()

# %% [markdown]
# `ParallelEnv` gives each env a process, and the same result. The classes and functions that you
# defined in the cells above travel with it. It pays off when a step is slow; this room is not.

# %%
with wb.ParallelEnv(3, make_env) as parallel:
    assert (parallel.rollout(60, fixed, break_when_any_done=False, seed=0) == batch).all()

# %% [markdown]
# ## Collecting batches
#
# A training loop wants batches of one size. A `Collector` yields them, carries episodes over from
# one batch to the next, and numbers the episodes. It works with any env, such as Gymnasium's.

# %%
carts = wb.GymEnv("CartPole-v1", num_envs=4)
collector = wb.Collector(carts, frames_per_batch=80, total_frames=4 * STEPS, seed=0)
episode = torch.cat([batch["collector", "traj_ids"] for batch in collector], dim=1)

plt.imshow(episode % 20, aspect="auto", cmap="tab20", interpolation="nearest")
plt.vlines(torch.arange(20, STEPS, 20) - 0.5, -0.5, 3.5, color="black")
plt.gca().set(xlabel="step (a line between batches, a colour for each episode)", ylabel="env")
plt.yticks(range(4))
plt.show()

# %% [markdown]
# ## Things to try
#
# - Swap `Fahrenheit()` and `ObservationNorm` in `make_env`. Which room temperature does an outer 0
#   mean now?
# - Read `td["reward"]` inside `Fahrenheit.forward` without declaring it, and read the error.
# - Write a transform that adds sensor noise from `self.generator`. Check that a seed repeats it.
# - Append `wb.CatFrames(2)`, so that a policy can see whether the room is warming or cooling.
# - Ask the collector for `episodes_per_batch=5` in place of `frames_per_batch`.
