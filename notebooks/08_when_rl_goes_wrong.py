# %% [markdown]
# # When RL goes wrong
#
# You will break two training runs for real, read the evidence, and fix them. One games its reward
# and the other collapses. It takes about 5 minutes to run on two cores.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import random
from collections import Counter

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Fewer steps, for a quick check.

policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"
)
untrained = policy.reference()


def train(env, held_out, steps, **settings):
    policy.sync(untrained)
    trainer = wb.GRPOTrainer(policy, env, eval_prompts=held_out, **settings)
    return trainer.train(1 if SHORT else steps, progress=False)


# %% [markdown]
# ## A reward that pays for the wrong thing
#
# The task is small word problems. The model tends to ramble until it is cut off, so we add what
# looks like a harmless nudge: a tenth of a point for stopping.

# %%
pairs = random.Random(0).sample([(a, b) for a in range(23, 90) for b in range(14, 90)], 216)
rows = wb.load_prompts(
    {"prompt": f"Mia has {a} boxes of {b} pens. How many pens has she?", "answer": a * b}
    for a, b in pairs
)
problems, unseen = rows[:200], rows[200:]
policy.max_new_tokens = 12


def correct(response, answer):
    return float(wb.answers_match(response, answer))


def stopped(stop_reason):
    return float(stop_reason == "stop")


def word_problems(nudge):
    env = wb.ChatEnv(problems, group_size=8, prompts_per_batch=3)
    return env.append_transform(wb.Reward(correct)).append_transform(wb.Reward(nudge, 0.1))


# %% [markdown]
# Before any training, ask what this reward pays for replies that take no skill.

# %%
wb.probe_reward(word_problems(stopped))

# %% [markdown]
# The right answer earns the most, which looks fine. But an empty reply earns more than an attempt
# that is cut off. Let us see what training makes of that.

# %%
hacked = train(word_problems(stopped), unseen, steps=16, lr=2e-5, warmup=0)
wb.learning_curve(hacked)

# %% [markdown]
# The reward rose. Was that good? Ask the run, and then read what the model now says.

# %%
hacked.diagnose()

# %%
wb.show(hacked.rollout(-1)[:8])

# %% [markdown]
# The model is almost never right, so within a group the nudge is the only difference, and the
# z-score blows a tenth of a point up to a full-sized advantage. A small weight is no protection.
# The surest way to stop in time is to skip the sum and say any number.
#
# **The fix** has two parts. Pay for form only when the answer is right, so that nothing can be
# earned by giving up. And start from problems that the model can sometimes solve, or there is no
# signal at all.

# %%
pairs = random.Random(0).sample([(a, b) for a in range(2, 13) for b in range(2, 13)], 121)
rows = wb.load_prompts(
    {"prompt": f"Mia has {a} boxes of {b} pens. How many pens has she?", "answer": a * b}
    for a, b in pairs
)
problems, unseen = rows[:89], rows[89:]


def right_and_stopped(response, answer, stop_reason):
    return correct(response, answer) * stopped(stop_reason)


probe = wb.probe_reward(word_problems(right_and_stopped))
assert probe.rewards["empty"] == probe.rewards["cut off"]  # Giving up no longer pays.
probe

# %%
honest = train(word_problems(right_and_stopped), unseen, steps=16, lr=1e-5, warmup=4)
wb.learning_curve(honest)

# %%
wb.show(honest.rollout(-1)[:8])

# %% [markdown]
# Now the model works the product out. Its replies still run into our limit of 12 tokens, and it can
# earn the nudge only by being right in fewer.
#
# ## A policy that collapses
#
# Now the reward is sound: 1 for the largest of four numbers. The fault is haste, a high learning
# rate with no warm-up. Whether haste hurts depends on the luck of the first batches, so we deal the
# bad luck ourselves: in the first 64 questions, the largest number happens to come first.

# %%
task = wb.largest_number(held_out=48)
policy.max_new_tokens = 6
unlucky = [row for row in task.train if f": {row['answer']}," in row["messages"][-1]["content"]]
questions = unlucky[-64:] + task.train[:512]


def largest(prompts):
    env = wb.ChatEnv(questions, group_size=8, prompts_per_batch=prompts, shuffle=False)
    return env.append_transform(wb.Reward(task.correct))


collapsed = train(largest(8), task.held_out, steps=15, lr=3e-5, warmup=0)
collapsed.diagnose()

# %% [markdown]
# What rule did it settle on? Count which of the four places it picks.


# %%
def places(run):
    batch, picks = run.rollout(-1), Counter()
    for row, reply in zip(batch["row"], batch["response"], strict=True):
        numbers = row["messages"][-1]["content"].rstrip("?").split(": ")[1].split(", ")
        picks[f"place {numbers.index(reply) + 1}" if reply in numbers else "none of them"] += 1
    return picks


places(collapsed)

# %% [markdown]
# Adam's first steps move every weight by the whole learning rate, however weak the evidence. A few
# lucky groups push the policy onto a shortcut, the samples of a group all come out the same, and
# with no spread there is no gradient to get it out again.
#
# **The fix** is to go slower while the evidence is thin: a lower rate, a warm-up, and more prompts
# in each step.

# %%
steady = train(largest(16), task.held_out, steps=24, lr=8e-6, warmup=8)
wb.compare({"hasty": [collapsed], "steady": [steady]})

# %%
for run in (hacked, honest, collapsed, steady):
    assert max(step["logprob_gap"] for step in run.metrics) < 1e-3
    print(run, [fault.name for fault in run.diagnose()])

# %% [markdown]
# In none of the four was the machinery at fault: sampling and training agreed throughout. The
# policy did what it was paid to do, as fast as it was allowed to.
#
# ## Things to try
#
# - Give the hacked run `objective="dr_grpo"`, which does not divide by the spread. Is it safe?
# - Rescue the hasty run with `kl=0.1` or `entropy=0.05` alone.
# - Step through the collapse with `wb.browse(collapsed)`, and find the step where it happened.

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(one_number)` prints an answer.
#
# **1. Close a loophole.** A colleague pays `float(answer in response)`, where `answer` is a whole
# number as a string. Think of what a lazy model could do with that. Then write a reward that is 1
# for a reply that names the answer and no other number, and 0 for any other.


# %%
def one_number(response, answer):
    return ...


course.check(one_number)

# %% [markdown]
# **2. Ask for brevity safely.** `right` says whether a reply is right, and `tokens` is its length,
# from 1 to 500. Write a reward that teaches the model to be right first and brief second, and that
# cannot be gamed as our nudge was. Many formulas will do: the check compares pairs of replies.


# %%
def short_and_right(right, tokens):
    return ...


course.check(short_and_right)

# %% [markdown]
# **3. Spot a collapse.** `rewards` is one step's tensor of 0s and 1s, of shape `[groups, size]`.
# Return whether the policy is stuck on a shortcut: GRPO gets no gradient from the step, and the
# reason is neither that the task is mastered nor that it is out of reach.


# %%
def has_collapsed(rewards):
    return ...


course.check(has_collapsed)

# %% [markdown]
# Next on the core path is notebook 9, *From REINFORCE to GRPO*.
