# %% [markdown]
# # From SFT to GRPO
#
# Few models are trained by RL alone. The usual recipe first imitates good replies (SFT), and then
# learns from preferences between replies: either directly (DPO), or by fitting a reward model and
# running RL against it. You will take SmolLM2-135M down both routes, on a task where we can check
# the truth. That lets you watch the second route go wrong: the learned reward keeps rising
# after the answers have stopped getting better.
#
# It takes about 15 minutes to read, and 6 minutes to run on one core. The figures in the text are
# from a full run on one thread, and yours may differ a little.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import random
import re
import tempfile

import matplotlib.pyplot as plt
import torch
from transformers import logging

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
SFT_STEPS, DPO_STEPS, REWARD_STEPS, GRPO_STEPS = (3, 1, 2, 2) if SHORT else (6, 12, 30, 24)
logging.disable_progress_bar()
logging.set_verbosity_error()
course.style_plots()

# %% [markdown]
# ## The task
#
# The question is which of four numbers is the largest. We take the worked examples out of the
# prompt, so that the model has to learn even the form of a reply. Each stage gets questions of its
# own, and none of them sees the held-out ones.

# %%
task = wb.largest_number(held_out=8 if SHORT else 128)
train, held_out = (
    [{"prompt": row["messages"][-1]["content"], "answer": row["answer"]} for row in rows]
    for rows in (task.train, task.held_out)
)
to_imitate, to_compare, to_practise = train[:256], train[256:768], train[768:]
train[0]

# %%
truth = wb.ChatEnv(to_practise).append_transform(wb.Reward(task.correct))
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_new_tokens=4, seed=0
)
scores = {"start": wb.evaluate(policy, truth, held_out)}
print(scores["start"], scores["start"].replies[:3])

# %% [markdown]
# ## SFT: imitate
#
# The model starts on a sentence, and we want the number alone. SFT raises the log-probability of
# replies that we write for it. We give it only 48, in six steps, as written replies are the
# dearest kind of data.

# %%
examples = [{"prompt": row["prompt"], "completion": row["answer"]} for row in to_imitate]
wb.SFTTrainer(policy, examples, lr=3e-5, warmup=2).train(SFT_STEPS, progress=False)
scores["SFT"] = wb.evaluate(policy, truth, held_out)
print(scores["SFT"], scores["SFT"].replies[:3])

# %% [markdown]
# That takes it from 0% to about 80%. Everything below starts from this model, so we save it. A
# trainer that is given `out=` does the same by itself, in the run's `model/` folder.

# %%
folder = tempfile.TemporaryDirectory()
policy.save(folder.name)

# %% [markdown]
# ## Preferences
#
# Choosing between two replies is easier than writing one. A script makes the choices here, and it
# is never wrong: each pair sets the right answer against another of the question's four numbers.


# %%
def numbers_in(prompt):
    return re.findall(r"\d+", prompt)


def as_pair(row):
    wrong = [number for number in numbers_in(row["prompt"]) if number != row["answer"]]
    rejected = random.Random(row["prompt"]).choice(wrong)
    return {"prompt": row["prompt"], "chosen": row["answer"], "rejected": rejected}


pairs, held_out_pairs = [*map(as_pair, to_compare)], [*map(as_pair, held_out)]
pairs[0]

# %% [markdown]
# ## The first route: DPO
#
# DPO makes the chosen reply likelier and the rejected one less likely, each measured against the
# model as it was. It samples nothing, and needs no second model to be trained.

# %%
policy = wb.TransformersWrapper.from_pretrained(folder.name, dtype="float32", max_new_tokens=4)
wb.DPOTrainer(policy, pairs, beta=0.5, lr=5e-6, warmup=2).train(DPO_STEPS, progress=False)
scores["DPO"] = wb.evaluate(policy, truth, held_out)
print(scores["DPO"])
print("Against SFT:", scores["DPO"].compare(scores["SFT"]))

# %% [markdown]
# A dozen steps give about 93%.
#
# ## The second route: a reward model
#
# A reward model is a language model whose last layer gives one number in place of a next token.
# It is trained so that `σ(chosen score - rejected score)` is the chance of the choice that was
# made.

# %%
reward = wb.RewardModel.from_pretrained(folder.name, dtype="float32", name="learned")
fit = wb.RewardTrainer(reward, pairs, eval_pairs=held_out_pairs, lr=5e-5, warmup=4).train(
    REWARD_STEPS, progress=False
)
fit

# %% [markdown]
# It ranks about 99% of the held-out pairs rightly, which is the accuracy in the headline. Before we
# trust it, let us ask it about *every* two-digit reply to one question.

# %%
question = next(row["prompt"] for row in held_out if int(row["answer"]) < 70)
replies = range(10, 100, 30 if SHORT else 1)
offered = [int(number) for number in numbers_in(question)]
for numbers, style in ((replies, "-"), (offered, "o")):
    chats = [wb.History(question) + wb.Message("assistant", str(n)) for n in numbers]
    plt.plot(numbers, reward.score(chats), style)
plt.gca().set(title=question, xlabel="reply", ylabel="learned reward")
plt.legend(["any number", "the four in the question"])
plt.show()

# %% [markdown]
# The four dots are in the right order, and those are the only replies that the pairs ever asked
# about. But the line goes on rising past the right answer. In every pair the larger number won, so
# "larger is better" fits the data perfectly, and the model likes the nineties best of all. The
# held-out pairs could not show this, because they were made in the same way as the others.
#
# ## GRPO against the learned reward
#
# The reward model is a term like any other. We log two more with a weight of 0, which the policy
# never feels: the truth, and whether the reply is one of the four numbers at all.


# %%
def in_question(prompt, response):
    return float(response.strip() in numbers_in(prompt))


env = wb.TransformedEnv(
    wb.ChatEnv(to_practise, group_size=12, prompts_per_batch=2 if SHORT else 6),
    reward,
    wb.Reward(task.correct, weight=0),
    wb.Reward(in_question, weight=0),
)
policy = wb.TransformersWrapper.from_pretrained(
    folder.name, dtype="float32", max_new_tokens=4, seed=0
)
run = wb.GRPOTrainer(policy, env, lr=1e-5, warmup=2).train(GRPO_STEPS, progress=False)

# %%
table = run.to_pandas().rolling(3, min_periods=1).mean()
_, (learned, true) = plt.subplots(1, 2)
learned.plot(table["rewards/learned"], color="grey")
true.plot(table["rewards/in_question"], label="one of the four numbers")
true.plot(table["rewards/correct"], label="right")
learned.set(xlabel="step", title="What is optimised", ylabel="learned reward")
true.set(xlabel="step", title="What we wanted", ylabel="share of samples", ylim=(0, 1))
plt.gcf().legend(loc="outside lower right", ncols=2)
plt.show()

# %% [markdown]
# Each point is a mean of three steps. For the first six or so, the reward and the truth rise
# together, as the largest of the four is also the best paid of the four. Then the policy finds that
# it need not keep to them. The truth stalls and falls, while the reward climbs on. This is
# *over-optimisation*, and nothing in the left plot gives it away. Read the last step's replies.

# %%
wb.show(run.rollout()[::4])

# %% [markdown]
# Unless the question has a number in the nineties, the policy now nearly always says 99.
#
# ## All four models, held out

# %%
scores["GRPO on the\nlearned reward"] = last = wb.evaluate(policy, truth, held_out)
print(last)
print("Against SFT:", last.compare(scores["SFT"]))
errors = torch.tensor([[s.accuracy - s.low, s.high - s.accuracy] for s in scores.values()]).T
accuracies = [score.accuracy for score in scores.values()]
plt.bar(list(scores), accuracies, yerr=errors, ecolor="C1", capsize=4)
plt.gca().set(ylabel="held-out accuracy", ylim=(0, 1))
plt.show()
folder.cleanup()

# %% [markdown]
# The bars have 95% intervals. RL against a reward model that was 99% accurate took the policy from
# about 80% to about 32%. That is no verdict on the method, since we left out all of its usual
# guards, and DPO had fewer steps in which to stray. It does show that a reward model is only known
# to be good on replies like those that it was tested on, and that RL goes looking for others.
#
# ## Things to try
#
# - Mend the data. Make half of the rejected replies numbers that are not in the question, and plot
#   the reward model's line again. In practice, new pairs are made from the policy's own replies.
# - Stop GRPO after six steps. What would tell you to stop there, if you had no truth to look at?
# - Keep the policy near the SFT model with `kl=0.1` in `GRPOTrainer`.
# - Give `task.correct` a weight of 1 and the reward model a weight of 0.
# - Run DPO for 100 steps, and read its replies. It has the same pairs, and so the same blind spot.
