# %% [markdown]
# # Replay buffers
#
# Experience costs more to collect than to learn from, so most algorithms keep some and use it
# again. A replay buffer does that with two parts: a *storage*, which decides how items are kept,
# and a *sampler*, which decides which of them make a batch.
#
# You will learn what each sampler draws, how a sum tree makes prioritised sampling cheap, and how
# much memory a language model's rollouts save by going unpadded. It takes about 15 minutes to read,
# and 30 seconds to run on one core. Only the last part loads a model.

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
from tensordict import TensorDict

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
BLUE, ORANGE, GREY = "#3b82c4", "#f58220", "#b8bec6"
course.style_plots()

# %% [markdown]
# ## A ring of slots
#
# Here are 30 numbered steps. An episode lasts 9 steps. For later, every 4 steps form a group, and
# the policy changes after every 8.

# %%
number = torch.arange(30)
steps = TensorDict(
    {
        "number": number,
        "next": {"done": (number % 9 == 8)[:, None]},
        "group": number // 4,
        "policy_version": number // 8,
    },
    batch_size=[30],
)

# %% [markdown]
# We write them to a buffer that has room for 24. The last line of the cell shows the buffer: the
# orange mark is the *write cursor*, where the next item will go.


# %%
def make_buffer(sampler, batch_size=8):
    storage = wb.LazyTensorStorage(24)
    buffer = wb.ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch_size, seed=0)
    buffer.extend(steps)
    return buffer


buffer = make_buffer(wb.RandomSampler())
buffer

# %% [markdown]
# Steps 24 to 29 have replaced steps 0 to 5. So the newest step and the oldest are neighbours, on
# the two sides of the cursor, although they have nothing to do with each other.

# %%
buffer[:]["number"]

# %% [markdown]
# ## What each sampler draws
#
# In the next pictures a row is one batch and a column is one slot, labelled with the step that it
# holds. A larger dot means that the slot was drawn more than once.


# %%
def plot_draws(buffer, title, edges=()):
    _, ax = plt.subplots(figsize=(8, 2.6), layout="constrained")
    for row in range(1, 10):
        _, info = buffer.sample(return_info=True)
        slots, times = info["index"].unique(return_counts=True)
        ax.scatter(slots, [row] * len(slots), s=30 * times, color=BLUE)
    for slot in edges:
        ax.axvline(slot - 0.5, color=GREY, linewidth=1)
    ax.axvline(buffer.cursor - 0.5, color=ORANGE)
    ax.set_xticks(range(len(buffer)), buffer[:]["number"].tolist())
    ax.set(title=title, xlabel="step", ylabel="batch", yticks=[1, 3, 5, 7, 9])
    ax.set(xlim=(-0.7, len(buffer) - 0.3), ylim=(9.7, 0.3))


plot_draws(buffer, "RandomSampler: every draw is independent")

# %% [markdown]
# Independent draws suit DQN and SAC, which sample a little from a large buffer. PPO makes a few
# epochs over a small one, and wants each step once in an epoch. Below, every three batches cover
# the buffer exactly.

# %%
buffer = make_buffer(wb.SamplerWithoutReplacement())
plot_draws(buffer, "SamplerWithoutReplacement: each step once in a pass")

# %% [markdown]
# With this sampler, a `for` loop over the buffer is one epoch.

# %%
epoch = torch.cat([batch["number"] for batch in buffer])
assert epoch.sort().values.tolist() == list(range(6, 30))

# %% [markdown]
# A recurrent policy or an n-step return needs steps that follow each other. `SliceSampler` draws
# runs of them: here two slices of four in each batch. No slice crosses the end of an episode
# (grey) or the cursor (orange). One may leave at the right and go on at the left, as step 24 does
# follow step 23. Steps 6 to 8 and 27 to 29 are too few to make a slice.

# %%
buffer = make_buffer(wb.SliceSampler(slice_len=4))
plot_draws(buffer, "SliceSampler: runs from one episode", edges=[3, 9, 18])
assert (buffer.sample(400)["number"].reshape(-1, 4).diff() == 1).all()

# %% [markdown]
# GRPO compares the replies to one prompt with each other, so it needs whole groups, and from a
# policy close to the present one. The newest version here is 3, and `max_age=1` admits versions 2
# and 3: steps 16 and up. With no age limit, steps 6 and 7 would still be left out, because the
# cursor has overwritten the rest of their group. (Steps 28 and 29 are simply a group of two.)

# %%
buffer = make_buffer(wb.GroupSampler(max_age=1))
plot_draws(buffer, "GroupSampler: whole, recent groups", edges=range(4, 24, 4))
assert buffer.sample()["policy_version"].min() >= 2

# %% [markdown]
# Some steps teach more than others. `PrioritizedSampler` draws each in proportion to a priority
# that you set, usually the size of its last prediction error. We raise three of them.

# %%
buffer = make_buffer(wb.PrioritizedSampler(alpha=1.0, beta=1.0))
buffer.update_priority(torch.tensor([2, 11, 19]), torch.tensor([5.0, 20.0, 10.0]))
buffer

# %%
plot_draws(buffer, "PrioritizedSampler: steps 11, 19 and 26 come up most")

# %% [markdown]
# That biases any average over a batch, the loss included. Each sample therefore carries a
# `priority_weight`, which is small for the items that come up often. With `beta=1` the weighted
# mean is unbiased again: the true mean of steps 6 to 29 is 17.5.

# %%
batch = buffer.sample(100_000)
weight, value = batch["priority_weight"], batch["number"].float()
weighted = (weight * value).sum() / weight.sum()
print(f"plain mean {value.mean():.2f}, weighted mean {weighted:.2f}")
assert abs(weighted - 17.5) < 0.1

# %% [markdown]
# ## The sum tree
#
# To draw by priority, lay the priorities end to end, pick a point along their total, and see whose
# stretch it falls in. A running sum would do, but changing one priority would mean redoing all of
# it. A *sum tree* keeps the sums of pairs, of pairs of pairs, and so on up to the total, so a
# change touches one node on each level.

# %%
priorities = torch.tensor([3.0, 1.0, 0.0, 4.0, 2.0, 6.0, 1.0, 3.0])
levels = [priorities]
while len(levels[0]) > 1:
    levels.insert(0, levels[0].reshape(-1, 2).sum(1))
levels

# %% [markdown]
# A search also visits one node on each level. If the point lies within the left child, go left.
# If not, take the left child's sum off it and go right.


# %%
def descend(mass):
    path = [0]
    for level in levels[1:]:
        left = 2 * path[-1]
        if mass < level[left]:
            path.append(left)
        else:
            mass = mass - level[left]
            path.append(left + 1)
    return path


path = descend(11.5)
path

# %% [markdown]
# For 11.5: it is past the 8 on the left, which leaves 3.5. That is within the next 8, and past the
# 2, so the search ends at slot 5.

# %%
_, ax = plt.subplots(figsize=(8, 3), layout="constrained")
for depth, level in enumerate(levels):
    width = 8 / len(level)
    for node, total in enumerate(level.tolist()):
        x, colour = (node + 0.5) * width - 0.5, ORANGE if path[depth] == node else GREY
        if depth:
            ax.plot([x, (node // 2 + 0.5) * 2 * width - 0.5], [depth, depth - 1], color=colour)
        ax.scatter(x, depth, s=650, color=colour, zorder=3)
        ax.text(x, depth, f"{total:g}", ha="center", va="center", color="black")
ax.set(title="Searching for 11.5", xlabel="slot", xticks=range(8), yticks=[], ylim=(3.5, -0.5))
ax.spines["left"].set_visible(False)

# %% [markdown]
# `wb.SumTree` is the same idea in C++, for a batch at a time and with eight children to a node.
# Ten million slots take eight levels. It agrees with ours, and never lands on the empty slot 2.

# %%
tree = wb.SumTree(8)
tree.update(torch.arange(8), priorities)
masses = torch.arange(0, tree.total, 0.25)
assert tree.search(masses).tolist() == [descend(mass)[-1] for mass in masses]
tree.search(masses).bincount() / 4

# %% [markdown]
# ## Ragged against padded
#
# A language model's episodes differ in length. Let us collect some real ones, from questions that
# invite short and long replies.

# %%
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", max_new_tokens=96, seed=0
)
prompts = [
    "What is the capital of France?",
    "Explain how a rainbow forms.",
    "Say hello.",
    "What is 7 + 5?",
    "Name one fruit.",
    "Write a short story about a lighthouse.",
    "Is ice cold? Answer yes or no.",
    "Translate 'good morning' into Spanish.",
]
env = wb.ChatEnv(prompts, group_size=4, prompts_per_batch=4, shuffle=False)

# %% [markdown]
# `RaggedTokenStorage` takes episodes as they are and lays their tokens end to end.

# %%
buffer = wb.ReplayBuffer(
    storage=wb.RaggedTokenStorage(32), sampler=wb.GroupSampler(max_age=1), batch_size=8, seed=0
)
for _ in range(1 if SHORT else 2):
    buffer.extend(wb.episodes(env.rollout(policy=policy)))
buffer

# %% [markdown]
# A rectangular storage would have to make every row as long as the longest. All of the grey below
# would be padding.

# %%
stored = buffer[:]
sampled, real = wb.pad(stored["masks", "full"])
lengths, replies = real.sum(1), sampled.sum(1)
_, ax = plt.subplots(figsize=(8, 3.6), layout="constrained")
rows = range(len(stored))
ax.barh(rows, lengths - replies, color=BLUE, label="prompt")
ax.barh(rows, replies, left=lengths - replies, color=ORANGE, label="reply")
ax.barh(rows, lengths.max() - lengths, left=lengths, color="#8884", label="padding")
ax.set(xlabel="tokens", ylabel="episode", ylim=(len(stored), -1))
ax.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
plt.show()

# %% [markdown]
# In practice it is worse: a storage is allocated before anyone knows the longest row, so it must
# allow for the longest *possible* one. Here are the bytes of the per-token leaves, as they are
# stored and as they would be if padded. The arena's figure includes its room to grow.

# %%
keys = [key for key in ("tokens", "masks", "log_probs", "offsets", "entropy") if key in stored]
per_token = sum(stored[key, "full"][0].element_size() for key in keys)
sizes = {
    "the tokens alone": per_token * lengths.sum().item(),
    "RaggedTokenStorage": buffer.nbytes,
    "padded to the longest row": per_token * real.numel(),
    "padded to a limit of 512": per_token * len(stored) * 512,
}
_, ax = plt.subplots(figsize=(8, 2), layout="constrained")
bars = ax.barh(
    list(sizes), [size / 1000 for size in sizes.values()], color=[GREY, BLUE, GREY, GREY]
)
ax.bar_label(bars, fmt="%.0f kB", padding=3)
ax.set(xlabel="kB", ylim=(3.6, -0.6))
plt.show()

# %% [markdown]
# A sample has the same form as the episodes that went in, so a loss or a view takes it directly.
# This one is two whole groups.

# %%
batch = buffer.sample()
assert batch["group"].unique(return_counts=True)[1].tolist() == [4, 4]
wb.show(batch)

# %% [markdown]
# ## Saving
#
# A save holds the items, the cursor, the sampler's state and the random generator. A buffer that
# loads it draws the very batches that the original would have drawn.

# %%
with tempfile.TemporaryDirectory() as folder:
    buffer.save(folder)
    copy = wb.ReplayBuffer(wb.RaggedTokenStorage(32), wb.GroupSampler(), batch_size=8).load(folder)
assert list(copy.sample()["response"]) == list(buffer.sample()["response"])

# %% [markdown]
# ## Things to try
#
# - Set `alpha` to 0.5 and then 0 in the prioritised buffer. What happens to the picture? How far
#   off is the weighted mean with `beta=0.4`?
# - Raise `slice_len` to 8. Which steps can still be drawn?
# - Set `buffer.sampler.policy_version = 2` on the last buffer, as a trainer would after two
#   updates, and sample again.
# - Raise `max_new_tokens` to 256. The gap between ragged and padded grows with the longest reply.
