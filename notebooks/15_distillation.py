# %% [markdown]
# # Distillation beside GRPO
#
# A reward tells a policy one number for a whole reply. A teacher tells it, at every token, how
# likely each word of the vocabulary should have been. *On-policy distillation* lets the student
# write its own replies, as in RL, and then moves it toward the teacher at each of their tokens.
#
# You will train SmolLM2-135M with GRPO, make the result a teacher, and give a fresh student the
# same seconds to learn from it. It takes about 10 minutes to read, and 5 minutes to run on one
# core. The figures in the text are from a full run on one thread. The race is against the clock, so
# yours will depend on your processor.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import time

import matplotlib.pyplot as plt
import torch
from transformers import logging

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
SECONDS = (2, 6) if SHORT else (30, 100)  # When each method is measured.
logging.disable_progress_bar()
course.style_plots()

# %% [markdown]
# ## The task and the clock
#
# The question is which of four numbers is the largest, as in the first notebook.


# %%
def untrained():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return wb.TransformersWrapper.from_pretrained(name, dtype="float32", max_new_tokens=4, seed=0)


def questions(replies, weight):
    env = wb.ChatEnv(task.train, group_size=replies, prompts_per_batch=2 if SHORT else 8)
    return env.append_transform(wb.Reward(task.correct, weight=weight))


task, teacher = wb.largest_number(held_out=8 if SHORT else 200), untrained()
start = wb.evaluate(teacher, questions(1, weight=1), task.held_out)
start

# %% [markdown]
# The two methods' steps differ in cost, so a fair race counts seconds. We count those of the
# processor, which other programs disturb less than they do the clock on the wall. With several
# threads, that count runs that many times as fast. Evaluation is off the clock.


# %%
def race(trainer):
    clock, scores = [0.0], []
    for limit in SECONDS:
        while clock[-1] < limit:
            began = time.process_time()
            trainer.step()
            clock.append(clock[-1] + time.process_time() - began)
        scores.append(wb.evaluate(trainer.policy, trainer.env, task.held_out))
        print(f"{clock[-1]:.0f} s, {len(clock) - 1} steps: {scores[-1]}")
    return trainer.run, clock[1:], scores


# %% [markdown]
# ## GRPO
#
# GRPO learns from the differences within a group, so it needs many replies to each question.

# %%
settings = {"lr": 1e-5, "warmup": 4}
results = {"GRPO": race(wb.GRPOTrainer(teacher, questions(16, weight=1), **settings))}

# %% [markdown]
# ## What a teacher says
#
# That policy is now our teacher. Here are both models' chances for the first digit of one reply,
# computed with plain transformers.

# %%
student, row = untrained(), task.held_out[0]
ids = student.tokenizer.apply_chat_template(
    row["messages"], add_generation_prompt=True, return_tensors="pt"
)["input_ids"]
with torch.no_grad():
    p, q = (
        each.model(ids.to(each.device)).logits[0, -1].softmax(-1) for each in (student, teacher)
    )

# %%
digits = student.tokenizer.convert_tokens_to_ids(list("123456789"))
plt.bar(torch.arange(1, 10) - 0.2, p[digits].cpu(), 0.4, label="student")
plt.bar(torch.arange(1, 10) + 0.2, q[digits].cpu(), 0.4, label="teacher")
plt.gca().set(title=row["messages"][-1]["content"], xlabel="first digit", xticks=range(1, 10))
plt.legend()
plt.show()

# %% [markdown]
# The loss at this token is the KL divergence between the two, summed over all 49,152 words. In the
# *reverse* direction the student's chances weight the sum, so it pays most for saying what the
# teacher would not. `wb.DistillLoss` is the mean of that over a batch's sampled tokens. For a
# reply of one token, it is the number that we get by hand.

# %%
by_hand = torch.xlogy(p, p / q).sum()

student.max_new_tokens = 1
one_token = wb.ChatEnv([row], group_size=1, prompts_per_batch=1).rollout(policy=student)
student.max_new_tokens = 4
loss = wb.DistillLoss(student, teacher)(one_token).item()
assert abs(loss - by_hand) < 1e-3 * (1 + by_hand)
print(f"by hand {by_hand:.4f}, DistillLoss {loss:.4f}")

# %% [markdown]
# ## Distillation
#
# One reply to each question is enough, as nothing is compared within a group. The reward has a
# weight of 0: it is logged for our plot, and the student learns from the teacher alone.

# %%
trainer = wb.DistillTrainer(student, questions(1, weight=0), teacher, **settings)
results["distillation"] = race(trainer)

# %% [markdown]
# Each episode keeps the KL at each of its tokens. In the first step's replies, you can see where
# the teacher disagreed: mostly at the first digit, where the reply is decided. GRPO would spread
# one advantage over all three tokens.

# %%
wb.show(trainer.run.rollout(1), color="teacher_kl", max_episodes=4)

# %% [markdown]
# ## Side by side

# %%
_, (sampled, greedy) = plt.subplots(1, 2, sharey=True)
for name, (run, clock, scores) in results.items():
    sampled.plot(clock, run.to_pandas()["rewards/correct"].rolling(5, min_periods=1).mean())
    scores = [start, *scores]
    errors = torch.tensor([[s.accuracy - s.low, s.high - s.accuracy] for s in scores]).T
    greedy.errorbar([0, *SECONDS], [s.accuracy for s in scores], errors, capsize=4, label=name)
sampled.set(title="Samples in training", xlabel="processor seconds", ylabel="share right")
greedy.set(title="Greedy, held out", xlabel="processor seconds", ylim=(0, 1.02))
greedy.legend(loc="lower right")
plt.show()

# %%
for seconds, taught, rewarded in zip(
    SECONDS, results["distillation"][2], results["GRPO"][2], strict=True
):
    print(f"Distillation less GRPO at {seconds} s: {taught.compare(rewarded)}")

# %% [markdown]
# Both go from about 25% to over 90%, and the student ends within a few points of its teacher
# without ever being told an answer. It needed about 150 sampled replies, where GRPO took 3,200.
#
# But it did not win the race. At 30 seconds it was some 7 points behind, and at 100 the interval of
# the difference included 0. Its steps cost about a third more, so it took 19 to GRPO's 25. With
# replies of three tokens, most of the work is reading the questions. The prefix tree does that once
# for a whole group, so GRPO's 16 replies come almost free, while the teacher must read each
# question again. And the teacher's own training was not on the student's clock.
#
# So count seconds, and not only samples. Distillation has more to offer where replies are long, so
# that a group is dear and one reward says little about each token, and where there is a good
# teacher but no reward.
#
# ## Things to try
#
# - Pass `direction="forward"`. The teacher's chances then weight the sum, so a student that gives
#   the right digit almost no chance still gets a strong push toward it.
# - Learn from both, with `questions(16, weight=1)` and `teacher_weight=0.1`.
# - Use `HuggingFaceTB/SmolLM2-360M-Instruct` as the teacher. Evaluate it first: a student copies
#   its teacher's mistakes too.
# - Give GRPO groups of two, and see how much of its lead came from the cheap replies.
