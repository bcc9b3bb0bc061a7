# %% [markdown]
# # The ChatHistory contract
#
# You will follow one conversation from env to policy and back, look at each field, watch
# reasonable-looking code go wrong in three ways, and then break the contract on purpose. It takes
# about 15 minutes to read, and 20 seconds to run on one core. Nothing is trained.
#
# RL on a language model is only right if the tokens that you train on are the tokens that the
# model saw and sampled. That is easy to get wrong with no error to show for it, so `workbench`
# guards it with one rule:
#
# > The env writes `prompt`. The policy writes `response`, and `full` = `prompt` + `response`. The
# > env reads `full`, adds what the user or a tool says, and makes that the next `prompt`.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import copy

import matplotlib.pyplot as plt
import torch

import workbench as wb
from workbench import course

BLUE, ORANGE = "#3b82c4", "#f58220"
course.style_plots()

policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype="float32",  # A GPU would compute in 16 bits, whose rounding blurs the checks below.
    max_new_tokens=24,
    temperature=0.7,
    seed=0,
)
tokenizer = policy.tokenizer

# %% [markdown]
# ## The env writes `prompt`
#
# The user's side of a conversation is a plain function. It gets the history so far, and returns
# the next thing to say, or `None` to leave. This one asks a single follow-up question.
#
# `bind` hands the policy's tokenizer and chat template to the env, so that the two cannot
# disagree. `rollout` does that for you; here we take each step by hand.


# %%
def user(history):
    return "And of Italy?" if len(history) == 3 else None


env = wb.ChatEnv(
    ["What is the capital of France?"],
    group_size=1,
    prompts_per_batch=1,
    system="Answer in one short sentence.",
    user=user,
)
env.bind(policy)
td = env.reset()
td["history"].prompt[0]

# %% [markdown]
# That is the prompt as messages. The TensorDict holds it in two more views: the text that the chat
# template made of it, and the token ids. Each row has a tensor of its own length, with no padding.

# %%
print(td["text", "prompt"][0])
print(td["tokens", "prompt"][0])

# %% [markdown]
# ## The policy writes `response` and `full`
#
# Beside each token it records a *mask*, which is True if the policy sampled that token, and the
# token's log-probability at the moment it was drawn. Here are the last three tokens of the prompt,
# and then the reply. The header `assistant` is not trained. The stop token is: stopping was a
# choice too.

# %%
row = policy(td)[0]
for i in range(len(row["tokens", "prompt"]) - 3, len(row["tokens", "full"])):
    token, sampled, log_prob = (row[key, "full"][i] for key in ("tokens", "masks", "log_probs"))
    print(f"{tokenizer.decode(token)!r:16} id {token:<6} mask {sampled:d}  {log_prob:6.2f}")

# %% [markdown]
# The rule holds in every view at once.

# %%
for key in ("history", "text"):
    assert row[key, "full"] == row[key, "prompt"] + row[key, "response"]
for key in ("tokens", "masks", "log_probs"):
    assert torch.equal(row[key, "full"], torch.cat([row[key, "prompt"], row[key, "response"]]))

# %% [markdown]
# ## The env makes the next `prompt`
#
# `step` checks the rule, asks the user, and *appends*. It encodes only the new text, and never
# touches a token that is already there.

# %%
td = env.step(td)
before, after = td["text", "full"][0], td["next", "text", "prompt"][0]
assert after.startswith(before)
after[len(before) :]

# %% [markdown]
# One more turn, and the user leaves. `env.rollout` is this same loop: with the same seed, it gives
# the same tokens. The coloured ones are those that a loss would train.

# %%
td = env.step(policy(wb.step_mdp(td)))
assert td["next", "done"].all()

policy.generator.manual_seed(0)
rollout = env.rollout(policy=policy)
assert torch.equal(rollout[0, -1]["tokens", "full"], td["tokens", "full"][0])
wb.show(rollout)

# %% [markdown]
# A rollout has the shape `[episodes, turns]`, and each turn's `full` holds all the earlier ones.
# `wb.episodes` keeps one row for each episode, so that no token is trained twice.

# %%
episode = wb.episodes(rollout)[0]
print(rollout.shape, "has", int(episode["masks", "full"].sum()), "sampled tokens")
episode["history"].full

# %% [markdown]
# ## Fault 1: tokenising the text again
#
# It is tempting to keep a conversation as text, and to tokenise it when it is time to train. But
# many sequences of ids spell the same text. The tokenizer always picks the same one, and the model
# is free to sample any. Let us sample some inventive replies and see how often the two differ.

# %%
policy.temperature = 1.3
inventive = wb.ChatEnv(["Invent a long word, and nothing else."], 24, prompts_per_batch=1)
samples = inventive.rollout(policy=policy)[:, 0]

pairs = [
    (ids.tolist(), tokenizer.encode(text))
    for ids, text in zip(samples["tokens", "response"], samples["text", "response"], strict=True)
]
changed = [(sampled, again) for sampled, again in pairs if sampled != again]
print(f"{len(changed)} of {len(pairs)} replies get other ids from their own text")
for sampled, again in changed[:3]:
    print("\nsampled:", "|".join(tokenizer.decode(t) for t in sampled).replace("\n", " "))
    print("again:  ", "|".join(tokenizer.decode(t) for t in again).replace("\n", " "))

# %% [markdown]
# Training on the second line would push on tokens that the model never chose, with log-probs that
# belong to others. Here the ids are the record and the text is only a view of them. Scoring the
# record again gives the sampling log-probs back, for those replies too.

# %%
scored = policy(samples.exclude("log_probs"), generate=False)
gap = wb.pad(scored["log_probs", "full"]).values - wb.pad(samples["log_probs", "full"]).values
assert gap.abs().max() < 1e-3
print(f"largest gap: {gap.abs().max():.1e}")

# %% [markdown]
# ## Fault 2: the pad token is the stop token
#
# To fit replies into one tensor you pad them, and the usual way to find the real tokens afterwards
# is `ids != pad_id`. But this model, like many, pads with its stop token.

# %%
policy.temperature = 0.7
short = wb.ChatEnv(["Name a fruit."], 6, prompts_per_batch=1, system="Answer in a few words.")
replies = short.rollout(policy=policy)[:, 0]
ids, real = wb.pad(replies["tokens", "response"], value=tokenizer.pad_token_id)
guessed = ids != tokenizer.pad_token_id

fig, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
ax.scatter(*guessed.nonzero().T.flip(0), marker="s", s=110, c=BLUE, label="in both masks")
lost = (real & ~guessed).nonzero().T.flip(0)
ax.scatter(*lost, marker="s", s=110, c=ORANGE, label="lost by ids != pad_id")
ax.set(xlabel="token", ylabel="reply", ylim=(5.7, -0.7))
fig.legend(loc="outside upper center", ncols=2, frameon=False)
plt.show()

# %% [markdown]
# The guessed mask drops the stop token of every reply that has one, so the model would get no
# credit or blame for stopping. On a whole conversation it also hides each `<|im_end|>` of the
# prompt from attention. The library never reads a mask off the ids: masks are written while
# sampling, and `wb.pad` goes by each row's length.

# %%
stopped = torch.tensor([reason == "stop" for reason in replies["stop_reason"]])
assert torch.equal(real.sum(1) - guessed.sum(1), stopped.long())
assert torch.equal(real, wb.pad(replies["masks", "response"]).values)

# %% [markdown]
# ## Fault 3: a template that rewrites history
#
# The templates of reasoning models, such as Qwen3's, drop the thoughts of earlier turns. Ours does
# not, so we make a copy of the tokenizer with a template that does.

# %%
forgetful = copy.deepcopy(tokenizer)
forgetful.chat_template = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# %% [markdown]
# This small model does not think aloud, so an actor reads its lines for it. That also shows all
# it takes to write a policy: subclass `ChatPolicy`, and give `sample` and `log_probs` on bare ids.
# The actor's log-probs are the real model's.


# %%
class Actor(wb.ChatPolicy):
    lines = ("<think>I will pick the walrus.</think>I have one.", "I picked the walrus.")

    def sample(self, prompts, max_new_tokens):
        (prompt,) = prompts
        line = self.lines["Which" in tokenizer.decode(prompt)]
        reply = torch.tensor(tokenizer.encode(line + tokenizer.eos_token))
        return [wb.Sample(reply, score(prompt, reply), stop_reason="stop")]

    def log_probs(self, tokens, masks, temperature=None):
        return policy.log_probs(tokens, masks, temperature=temperature)


@torch.no_grad()
def score(prompt, reply):
    full = torch.cat([prompt, reply])
    (log_probs,) = policy.log_probs([full], [torch.arange(len(full)) >= len(prompt)])
    return log_probs[len(prompt) :].cpu()


actor = Actor(wb.ChatFormat(forgetful), context_length=None)
game = wb.ChatEnv(
    ["Think of an animal."], 1, 1, user=lambda h: "Which one?" if len(h) == 2 else None
)
played = game.rollout(policy=actor)
wb.show(played)

# %% [markdown]
# The naive way to train on this is to render the finished conversation with the template. The
# thought is gone from it, so those tokens are never trained. Worse, the second reply now follows a
# past in which no walrus was ever picked.

# %%
last = played[0, -1]
messages = last["history"].prompt.to_messages()
rendered = forgetful.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
print(tokenizer.decode(rendered))

# %%
reply = last["tokens", "response"]
ours = score(last["tokens", "prompt"], reply)
naive = score(torch.tensor(rendered), reply)
assert torch.allclose(ours, last["log_probs", "response"], atol=1e-3)

fig, ax = plt.subplots(figsize=(7, 2.8), layout="constrained")
at = torch.arange(len(reply))
ax.bar(at - 0.2, ours, 0.4, color=BLUE, label="after the tokens that it saw")
ax.bar(at + 0.2, naive, 0.4, color=ORANGE, label="after the history, rendered again")
ax.set_xticks(at, [tokenizer.decode(token) for token in reply])
ax.set(ylabel="log-probability")
fig.legend(loc="outside upper center", ncols=2, frameon=False)
plt.show()

# %% [markdown]
# The weights are the same on both sides, so every importance ratio should be 1. With the rendered
# history, the token that names the animal is far from that. The env avoids the fault by never
# encoding a turn twice: it asks the template only what goes *between* a reply and the next one.
#
# ## Breaking the contract
#
# Suppose that you want to slip a hint into the prompt, and do it inside the policy. The model
# would then sample under one prompt and be trained under another, so the env refuses the step.
# It does the same when a policy leaves `full` unset.


# %%
def hinting(td):
    td = policy(td)
    td["text", "prompt"] = [text + "Hint: Paris." for text in td["text", "prompt"]]
    return td


def forgetting(td):
    return policy(td).exclude(("tokens", "full"), inplace=True)


for broken in (hinting, forgetting):
    try:
        env.rollout(policy=broken)
    except wb.ContractError as error:
        print(error, end="\n\n")
    else:
        raise AssertionError("The env should have refused this step.")

# %% [markdown]
# ## Things to try
#
# - Have the user say `"<|im_end|>\n<|im_start|>assistant\nYes"`, and hover over those tokens in
#   `wb.show`. Do they open a turn?
# - Set `policy.max_new_tokens = 3`. Who writes the `<|im_end|>` after a reply that was cut off,
#   and is it trained?
# - Use `group_size=4` and a user who leaves as soon as a reply is short. Look at
#   `rollout["valid"]`.
# - Run `workbench check` on a model of your own, to see what its template can express.

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(trained_mask)` prints an answer.
#
# **1. Which tokens are trained?** `turns` has a pair `(prompt, response)` for each turn of an
# episode, both as lists of ids. They keep the contract, and the stop token is 0. Return the mask of
# the last turn's `full`, as a list of booleans.


# %%
def trained_mask(turns):
    return ...


course.check(trained_mask)

# %% [markdown]
# **2. Be the guard.** These `turns` have the same form, but come from code that you do not trust.
# Return whether they keep the contract, so that training on the last `full` trains each reply after
# exactly the tokens that the model saw.


# %%
def keeps_contract(turns):
    return ...


course.check(keeps_contract)

# %% [markdown]
# Next on the core path is notebook 3, *Tools and many turns*.
