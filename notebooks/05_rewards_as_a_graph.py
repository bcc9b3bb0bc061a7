# %% [markdown]
# # Rewards as a graph
#
# A real reward is seldom one function. Here a language model writes film reviews, and four things
# score them: a rule, a reward model, a slow judge and a KL penalty. You will add them up by hand,
# let the env do it, and then flip one switch so that they run at the same time, with the same
# result to the last bit. It takes about 15 minutes to read, and 90 seconds to run on one core.
#
# It downloads SmolLM2-135M and a sentiment classifier, about 270 MB each.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import asyncio
import os

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
STEPS = 1 if SHORT else 12
logging.disable_progress_bar()
course.style_plots()

# %% [markdown]
# ## Something to score
#
# Each batch has two prompts and four replies to each. A row's other columns, such as `topic`
# here, are there for reward functions to use.

# %%
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_new_tokens=20, seed=0
)
topics = ["plot", "acting", "music", "ending", "dialogue", "villain"]
rows = [
    {"prompt": f"In five words, what was wrong or right with the film's {topic}?", "topic": topic}
    for topic in topics
]
chat = wb.ChatEnv(rows, group_size=4, prompts_per_batch=2)

# %% [markdown]
# We sample one batch and keep it, so that every experiment below scores the same replies.

# %%
chat.bind(policy)
sampled = policy(chat.reset())
replies = wb.replies(sampled)
for reply in replies:
    print(repr(reply))

# %% [markdown]
# ## Four terms
#
# **A rule.** A reward function asks by name for what it needs. This one wants replies that end by
# themselves, before the token limit cuts them off.


# %%
def finished(stop_reason):
    return float(stop_reason == "stop")


# %% [markdown]
# **A reward model.** This classifier gives the chance that a text is positive. A model is quicker
# on a whole batch, so the function takes a list and returns one.

# %%
name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(name)
classifier = AutoModelForSequenceClassification.from_pretrained(name)


@torch.no_grad()
def positive(response):
    inputs = tokenizer(response, padding=True, truncation=True, return_tensors="pt")
    return classifier(**inputs).logits.softmax(-1)[:, 1]


# %% [markdown]
# **A slow judge.** In practice this is a large model behind an API, and most of its time is spent
# waiting. Ours is a stand-in that waits a second and looks for the topic. It is `async`, so all
# rows wait together. It returns `None` for an empty reply: *not scored*, which differs from 0.


# %%
async def on_topic(response, topic):
    await asyncio.sleep(1.0)
    return float(topic in response.lower()) if response.strip() else None


# %% [markdown]
# **A KL penalty** keeps the policy near a frozen copy of itself. It is a *shaping* term: it adjusts
# a score, but cannot turn "not scored" into one, and evaluation leaves it out.
#
# Each term has a weight, and is a transform like any other.

# %%
env = wb.TransformedEnv(
    chat,
    wb.Reward(finished, weight=0.5),
    wb.Reward(positive, batched=True),
    wb.Reward(on_topic, weight=0.5),
    wb.KLRewardTransform(policy.reference(), coef=0.02),
)
env.bind(policy)

# %% [markdown]
# ## In turn
#
# A `ChatEnv` keeps all of its state in the TensorDict, so we can step a copy of the same batch as
# often as we like. Each term is logged under `("next", "rewards")`, and their weighted sum is
# `("next", "reward")`.

# %%
env.step(sampled.copy())  # The first call warms the models up.
in_turn = env.step(sampled.copy())["next"]
seconds_in_turn = env.graph.seconds
terms = in_turn["rewards"]

weights = {"finished": 0.5, "positive": 1.0, "on_topic": 0.5, "kl": -0.02}
by_hand = sum(weight * terms[key].nan_to_num() for key, weight in weights.items())
torch.testing.assert_close(in_turn["reward"], by_hand)

# %% [markdown]
# Here is what each term adds to each reply. The KL is still zero, since the policy has not moved.

# %%
left = torch.zeros(len(replies))
for key in ("finished", "positive", "on_topic"):
    part = weights[key] * terms[key][:, 0].nan_to_num()
    plt.barh(range(len(replies)), part, left=left, label=key)
    left += part
plt.yticks(range(len(replies)), [repr(reply[:44]) for reply in replies], size=8, parse_math=False)
plt.gca().set(xlabel="reward", ylim=(len(replies) - 0.5, -0.5))
plt.gcf().legend(loc="outside upper right", ncols=3)
plt.show()

# %% [markdown]
# Every transform declares the keys that it reads and writes, and that makes a graph. No term reads
# what another writes, so only the sum has to wait. The bars show that they still ran one by one.

# %%
env

# %% [markdown]
# ## Concurrently
#
# One switch. Each transform now starts as soon as those that it waits for have finished. It gets
# a view of its own keys, and the env merges the results in the order of appending.

# %%
env.concurrent = True
together = env.step(sampled.copy())["next"]

exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
torch.testing.assert_close(together["reward"], in_turn["reward"], **exactly)
print(f"in turn: {seconds_in_turn:.2f} s, concurrently: {env.graph.seconds:.2f} s")
env

# %% [markdown]
# The two models now work while the judge waits. They share the processor with each other, so each
# may take longer than it did alone: concurrency hides waiting, and makes no arithmetic cheaper.
#
# ## A term that depends on others
#
# Praise is cheap, so say we want a bonus only for replies that are positive *and* on topic. A
# `RewardTerm` can read other terms. Its `in_keys` are all that the graph needs to place it.


# %%
class Both(wb.RewardTerm):
    in_keys = (("rewards", "positive"), ("rewards", "on_topic"))

    def step(self, root, td):
        td[self.term_keys[0]] = td["rewards", "positive"] * td["rewards", "on_topic"]


web = wb.TransformedEnv(env, Both({"both": 1.0}))
web.step(sampled.copy())
web

# %% [markdown]
# The result can only be trusted if the declarations are true, so they are enforced. A term that
# peeks at a key that it did not declare is stopped, whether or not it runs concurrently.


# %%
class Peeks(Both):
    in_keys = (("rewards", "positive"),)


try:
    wb.TransformedEnv(env, Peeks({"both": 1.0})).step(sampled.copy())
except wb.TransformError as error:
    print(error)

# %% [markdown]
# ## Train on it
#
# The trainer needs nothing more, and logs each term. A dozen steps of eight replies are far too
# few to judge a reward by, but they show which terms move first, and what that costs in KL. The
# trainer may warn that many replies are cut off: that is what `finished` is there to change.

# %%
run = wb.GRPOTrainer(policy, env, lr=1e-5, seed=0).train(steps=STEPS, progress=False)

table = run.to_pandas()
_, (scores, drift) = plt.subplots(1, 2, width_ratios=(3, 2))
for key in ("finished", "positive", "on_topic"):
    scores.plot(table[f"rewards/{key}"], marker=".", label=key)
drift.plot(table["rewards/kl"], marker=".", color="grey")
scores.set(xlabel="step", ylabel="mean score", ylim=(-0.05, 1.05))
drift.set(xlabel="step", ylabel="KL (nats a reply)")
plt.gcf().legend(loc="outside upper left", ncols=3)
plt.show()

# %% [markdown]
# Curves never tell the whole story. Read the replies.

# %%
wb.show(env.rollout(policy=policy))

# %% [markdown]
# ## Things to try
#
# - Give `positive` a weight of 0. It is still logged, and no longer trained on.
# - Pass `resources=["cpu"]` to the reward model and to the KL term. They now take turns, and the
#   graph shows it.
# - Make the judge raise for one topic. The error names the function and the row.
# - Train for 60 steps with `coef=0`, and see what the policy finds that pleases the classifier.
