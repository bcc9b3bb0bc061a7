# %% [markdown]
# # Tools and many turns
#
# You will give an env a tool, teach the model the *form* of a call from sixteen demonstrations, and
# then let GRPO improve *what it asks*, from rewards alone. The model is measured on held-out
# questions at each stage. It takes about 15 minutes to read, and 5 minutes to run on two cores.
#
# A model with 135 million parameters cannot multiply 721 by 25. It can learn to ask a calculator.
# That takes two turns: the model writes a call, the env answers it, and the model replies.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import random

import matplotlib.pyplot as plt
import torch

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"
BLUE, ORANGE, GREY = "#3b82c4", "#f58220", "#b8bec6"
course.style_plots()

# %% [markdown]
# ## Word problems
#
# There are eight kinds, two for each operation. The arithmetic is too hard for the model, and the
# reading is not trivial either: it has to find the two numbers and choose the operation. We will
# demonstrate only four of the kinds, and leave the others to be learned by trial. Held-out
# questions are of all eight, with numbers that training never has in that story.

# %%
STORIES = {
    "bus": ("+", "A bus has {a} riders. {b} more get on. How many now?"),
    "stamps": ("+", "Ann has {a} stamps and Bo has {b}. How many in all?"),
    "eggs": ("-", "A shop has {a} eggs and sells {b}. How many are left?"),
    "height": ("-", "Tom is {a} cm and Mia is {b} cm. How much taller is Tom?"),
    "pens": ("*", "{a} boxes hold {b} pens each. How many pens?"),
    "tickets": ("*", "A ticket costs ${a}. What do {b} tickets cost?"),
    "sweets": ("/", "{a} sweets are shared by {b} kids. How many each?"),
    "chairs": ("/", "{a} chairs stand in rows of {b}. How many rows?"),
}


def problems(rounds, seed):
    rng = random.Random(seed)
    for kind, (operation, story) in [*STORIES.items()] * rounds:
        b = rng.randint(12, 49)
        a = b * rng.randint(9, 20) if operation == "/" else rng.randint(100, 999)
        needed = f"{a}{operation}{b}"
        prompt, answer = story.format(a=a, b=b), wb.calculator(needed)
        yield {"prompt": prompt, "kind": kind, "needed": needed, "answer": answer}


# %%
SHOWN = ("bus", "eggs", "pens", "sweets")
to_show = [row for row in problems(4, seed=0) if row["kind"] in SHOWN]
to_practise = list(problems(20, seed=1))
seen = {row["prompt"] for row in to_show + to_practise}
held_out = [row for row in problems(1 if SHORT else 10, seed=2) if row["prompt"] not in seen]
held_out[4]

# %% [markdown]
# ## An env with a tool
#
# A tool is a plain function, and what the model is told about it comes from its signature and its
# docstring. When a reply holds a call, the env runs it and answers in a tool turn. When it holds
# none, the episode ends, and the reward looks at that last reply.


# %%
def correct(response, answer):
    return float(wb.answers_match(response, answer))


SYSTEM = "Solve the problem."
env = wb.ChatEnv(
    to_practise,
    group_size=6,
    prompts_per_batch=2 if SHORT else 8,
    shuffle=False,  # So that a batch has one question of each kind.
    system=SYSTEM,
    tools=[wb.calculator],
    max_turns=2,
).append_transform(wb.Reward(correct))
env.tools.schemas[0]

# %% [markdown]
# SmolLM2's chat template has no place for tool calls. It would drop them without a word, so the
# env refuses it.

# %%
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype="float32",  # A GPU would compute in 16 bits, whose rounding blurs the checks below.
    max_new_tokens=40,
    token_budget=512,
    seed=0,
)
try:
    env.bind(policy)
except ValueError as error:
    print(error)

# %% [markdown]
# We take that advice. A model that was made for tools, such as Qwen's, would not need it. Here is
# how the untrained model does with the calculator on offer, in 40 tokens a reply.

# %%
policy.format.inline_tools = True
results = {"base": wb.evaluate(policy, env, held_out)}
print(results["base"])
results["base"].replies[:3]

# %% [markdown]
# ## Teach the form with SFT
#
# RL can only strengthen what a model sometimes does, and this one does not write calls. So we show
# it some. A demonstration is a `History` with a call, its result and the final answer.


# %%
def demonstration(row):
    call = wb.ToolCall("calculator", {"expression": row["needed"]})
    messages = [
        wb.Message("system", SYSTEM),
        wb.Message("user", row["prompt"]),
        wb.Message("assistant", tool_calls=(call,)),
        wb.Message("tool", row["answer"]),
        wb.Message("assistant", row["answer"]),
    ]
    return wb.History(messages, tools=env.tools.schemas)


demonstrations = [demonstration(row) for row in to_show]
demonstrations[0]

# %% [markdown]
# The supervised loss is the mean of $-\log \pi$ over the tokens that the assistant writes. The
# tool's result is not among them: a model that is trained on results learns to make them up. We
# work the loss out by hand once, and check it against `SFTLoss`.

# %%
sft = wb.SFTLoss(policy)
(tokens,), (mask,) = sft.encode(demonstrations[:1])
print("trained:", policy.tokenizer.decode(tokens[mask]))

tokens, mask = tokens.to(policy.device), mask.to(policy.device)
with torch.no_grad():
    log_probs = policy.model(tokens[None]).logits[0, :-1].log_softmax(-1)
    by_hand = -log_probs.gather(1, tokens[1:, None])[mask[1:]].mean()
    assert torch.allclose(by_hand, sft(demonstrations[:1]), atol=1e-4)

# %% [markdown]
# Four steps of four demonstrations are enough for the form. They all start with the same long
# system prompt, which the prefix tree computes once a step.

# %%
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-4, fused=True)
for step in range(2 if SHORT else 4):
    loss = sft.backward(demonstrations[4 * step : 4 * step + 4])["loss"]
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss:.3f}")
del optimizer

results["SFT"] = wb.evaluate(policy, env, held_out)
results["SFT"]

# %% [markdown]
# ## Look before you train
#
# Here is a group of samples for one question of a new kind, coloured by advantage. An episode gets
# one reward, at its end, and one advantage, which all of its sampled tokens share over both turns.
# The tool turn between them has no colour, because it is never trained.

# %%
new_kinds = [row for row in to_practise[: 2 if SHORT else 8] if row["kind"] not in SHOWN]
batch = wb.episodes(env.with_prompts(new_kinds, group_size=6).rollout(policy=policy))
most_mixed = batch["reward"].view(-1, 6).std(1).argmax()
wb.show(batch[batch["group"] == most_mixed], color="advantage")

# %% [markdown]
# The reward says nothing about calls. It does not have to: the samples of a group share their
# tokens up to where they first differ, and on shared tokens the advantages nearly cancel. What is
# left pushes on the choices that set the samples apart, such as the operation.
#
# ## Improve the calls with GRPO
#
# Training over many turns needs nothing new. `logprob_gap` confirms that the log-probs which the
# loss computes, on the whole conversation at once, are those that were sampled turn by turn.

# %%
run = wb.GRPOTrainer(policy, env, lr=1e-5, warmup=2).train(steps=1 if SHORT else 8)
gap = max(step["logprob_gap"] for step in run.metrics)
assert gap < 1e-3
print(f"largest log-prob gap: {gap:.1e}")

results["SFT + GRPO"] = wb.evaluate(policy, env, held_out)

# %% [markdown]
# On the left is the reward while training. It is sampled at temperature 1, on only eight questions
# a step, so it is noisy. On the right is greedy accuracy on the held-out questions, with 95%
# intervals.

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained", sharey=True)
left.plot(*zip(*((m["step"], m["reward"]) for m in run.metrics), strict=True), "o-", color=BLUE)
left.set(xlabel="GRPO step", ylabel="share right", title="Training", ylim=(0, 1.05))
for (stage, result), color in zip(results.items(), (GREY, ORANGE, BLUE), strict=True):
    right.bar(f"{stage}\n{result.accuracy:.0%}", result.accuracy, color=color)
right.vlines(range(3), *zip(*((r.low, r.high) for r in results.values()), strict=True), "C2")
right.set(title=f"Held out ({len(held_out)} questions)")
plt.show()

# %% [markdown]
# The three were asked the same questions, so the fair test of what GRPO added is a paired one:
# on how many questions did it turn wrong into right, and on how many the reverse? It is still one
# run, with one seed.

# %%
for stage, result in results.items():
    shown = torch.tensor([row["kind"] in SHOWN for row in result.prompts])
    parts = result.correct[shown].mean(), result.correct[~shown].mean()
    print("{:12}{}: {:.0%} of the kinds shown, {:.0%} of the others".format(stage, result, *parts))
results["SFT + GRPO"].compare(results["SFT"])

# %% [markdown]
# Finally, a question of a kind that it has never seen, with a user who asks a follow-up. Tools and
# a user go in the same env: a reply with a call goes to the tool, and any other to the user. Do
# not expect too much. All it has practised is eight kinds of story, each with one question.

# %%
policy.temperature = 0.0
chat = wb.ChatEnv(
    ["A farm has 312 sheep and buys 45 more. How many now?"],
    group_size=1,
    prompts_per_batch=1,
    system=SYSTEM,
    tools=[wb.calculator],
    user=lambda history: "Each has 4 legs. How many legs?" if len(history) < 6 else None,
    max_turns=4,
)
wb.episodes(chat.rollout(policy=policy))["history"].full[0]

# %% [markdown]
# ## Things to try
#
# - Skip SFT, and run GRPO on the base model. What does `run.diagnose()` say?
# - Show it only bare sums, such as "What is 721 times 25?". Does the form carry over to stories?
# - Add a story whose numbers come in the other order: "Take {b} away from {a}". Can GRPO find the
#   swap with no demonstration?
# - Raise `max_turns` to 3, and look for samples that recover from a tool's error message.
# - Charge for length with `wb.Reward(lambda response_tokens: -response_tokens / 500, name="cost")`.

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(two_calls)` prints an answer.
#
# **1. Demonstrate two calls.** The question is "`a` red boxes and `b` blue boxes hold `c` pens
# each. How many pens?". Return the list of `wb.Message` that should follow it, to teach the model
# to ask the calculator for the number of boxes, then for the number of pens, and then to reply with
# that number alone.


# %%
def two_calls(a, b, c):
    return ...


course.check(two_calls)

# %% [markdown]
# **2. Where does the push land?** `replies` is a group for one question, each as a list of tokens,
# and `advantages` has a number for each. A reply pushes on each of its own choices by its
# advantage. Return the whole group's push on the choice that the first reply made at position `t`,
# counted from 0. Ignore any weighting by length.


# %%
def net_push(replies, advantages, t):
    return ...


course.check(net_push)

# %% [markdown]
# Next on the core path is notebook 7, *Write your own objective*.
