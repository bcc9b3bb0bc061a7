# %% [markdown]
# # Games and credit
#
# You will write a game, see a batch of its episodes as a tree, work out by hand which move deserves
# the credit for a win, and watch a model find binary search from reward alone. It takes 6 to 8
# minutes to run on one core. It needs 5 GB of memory.

# %% [markdown]
# > **Opened on its own, as on Colab?** Install the package first. With its repository's address as
# > `URL`, run `%pip install "workbench[lab,gym] @ git+URL"`. Or upload a clone or a wheel, and
# > run `%pip install "./PATH[lab,gym]"`. Then restart the kernel. Do not install it by its name
# > alone: on PyPI, that name belongs to another project.

# %%
import os
import tempfile
from statistics import fmean

import matplotlib.pyplot as plt
import torch

import workbench as wb
from workbench import course

SHORT = os.environ.get("WORKBENCH_SHORT") == "1"  # Fewer steps, for a quick check.
course.style_plots()

# %% [markdown]
# ## A game
#
# The model has three guesses to find a number from 1 to 7, and is told "higher" or "lower". A
# player who ignores the hints wins 3 games in 7. Only one strategy wins them all.
#
# A game is a class with two methods. `reset` gives the opening messages, in which two examples show
# the format. `step` hears a reply, and returns what to say next, the reward, whether the game is
# over, whether it was cut short, and a dict for extras.

# %%
OPENING = [
    {"role": "system", "content": "Answer with the number only."},
    {"role": "user", "content": "Pick a number from 1 to 9."},
    {"role": "assistant", "content": "2"},
    {"role": "user", "content": "Pick a number from 1 to 9."},
    {"role": "assistant", "content": "6"},
    {"role": "user", "content": "Guess my number from 1 to 7."},
]


# %%
class Guess:
    def reset(self, seed):
        self.secret, self.left = seed % 7 + 1, 3
        return OPENING, {}

    def step(self, reply):
        if not reply.strip().isdecimal():
            return "That is not a number.", 0.0, True, False, {}
        guess, self.left = int(reply), self.left - 1
        if guess == self.secret:
            return "Right.", 1.0, True, False, {}
        hint = "Higher" if self.secret > guess else "Lower"
        return f"{hint} than {guess}.", 0.0, self.left == 0, False, {}


# %% [markdown]
# Play a game yourself before a model does.

# %%
game = Guess()
game.reset(seed=4)
[game.step(reply)[:3] for reply in ("2", "7", "5")]

# %% [markdown]
# ## Let the model play
#
# `GameEnv` makes a new game for every episode. The games of one group get the same seed, and so the
# same secret. A move is one digit, so a reply needs only one token.

# %%
policy = wb.TransformersWrapper.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_new_tokens=1, seed=0
)
env = wb.GameEnv(Guess, group_size=4, prompts_per_batch=7)
batch = wb.episodes(env.rollout(policy=policy))
wb.show(batch[:4])

# %% [markdown]
# Every turn has a reward of its own. Here only a winning turn earns anything.

# %%
wb.turn_rewards(batch)[:4]

# %% [markdown]
# ## The batch is a tree
#
# The model cannot see the secret, so all 28 episodes begin with the same tokens. They part where
# the model guesses differently, and where the game answers differently. Each branch shows how many
# episodes took it, and their mean reward.
#
# The colours are GRPO's credit: every move of an episode gets the episode's advantage in its group.

# %%
wb.show_tree(batch, "episode")

# %% [markdown]
# That is a blunt signal. A sound first guess is blamed for a foolish third one, and a group that
# lost every game teaches nothing.
#
# ## Tree credit, by hand
#
# The tree knows more. The mean reward of the episodes that reached a position says what that
# position is worth, with no critic to train. So judge each move against the *other* episodes that
# stood where it stood:
#
# $$A_{i,t} = R_i - \operatorname{mean}\{R_j : j \ne i,\ x_{j,<t} = x_{i,<t}\}$$
#
# Leaving out the episode itself keeps its own move out of its baseline, so the gradient is
# unbiased. Where no other episode came this way, take those that kept to its path the longest.

# %%
tokens = [row.tolist() for row in batch["tokens", "full"]]
rewards = batch["reward"].tolist()


def companions(i, t):
    """The other episodes that begin with episode i's first t tokens, or with the most of them."""
    others = [j for j, row in enumerate(tokens) if j != i and row[:t] == tokens[i][:t]]
    return others or companions(i, t - 1)


def advantage(i, t):
    return rewards[i] - fmean(rewards[j] for j in companions(i, t))


# %% [markdown]
# Follow one episode: the win that took the most moves. Its first move is compared with everyone,
# and its later ones with fewer. A move gets no credit if those few did just as well.

# %%
moves = [mask.nonzero().flatten().tolist() for mask in batch["masks", "full"]]
best = max(range(len(batch)), key=lambda i: (rewards[i], len(moves[i])))
for t in moves[best]:
    guess, others = policy.tokenizer.decode(tokens[best][t]), len(companions(best, t))
    print(f"guess {guess}: credit {advantage(best, t):+.2f}, against {others} other episodes")

# %% [markdown]
# Do that for every sampled token, and you have `wb.credit.by_tree`. In a game that pays along the
# way, the library counts only the rewards from the token's turn on. Here that is the whole reward.

# %%
by_hand = [torch.zeros(len(row)) for row in tokens]
for i, own in enumerate(moves):
    for t in own:
        by_hand[i][t] = advantage(i, t)

torch.testing.assert_close(by_hand, wb.credit.by_tree(batch))
assert any(row.any() for row in by_hand)
wb.show_tree(batch, by_hand)

# %% [markdown]
# A move that several episodes share now has the colour of its branch against the others at that
# fork: blue if the branch won more often, and orange if it won less often.
#
# ## Train
#
# Pass `credit="tree"`, and the trainer does the same at every step. An entropy bonus keeps the
# model trying other openings for a while, and falls to 0 by the last step. Training draws seeds of
# a million and more, and the accuracy is that of greedy play on seeds 0 to 6.
#
# A run with a folder keeps every step's episodes. This one takes about 2 GB with its checkpoint,
# and is removed when the kernel stops.

# %%
folder = tempfile.TemporaryDirectory()
trainer = wb.GRPOTrainer(
    policy,
    wb.GameEnv(Guess, group_size=6, prompts_per_batch=4 if SHORT else 16),
    credit="tree",
    out=folder.name,
    eval_prompts=range(7),
    callbacks=[wb.Dashboard()],
    lr=1e-5,
    warmup=4,
    entropy=0.05,
    entropy_steps=48,
)
run = trainer.train(steps=2 if SHORT else 48)

# %% [markdown]
# Anything above the line needs the hints.

# %%
figure = wb.learning_curve(run)
figure.axes[0].axhline(3 / 7, color="grey", linestyle=":")
figure

# %% [markdown]
# ## The strategy
#
# Nobody told the model where to start. Here is how often it opened with each number, step by step.

# %%
steps = run.rollout_steps
openings = [[h[len(OPENING)].content for h in run.rollout(s)["history"].full] for s in steps]
_, ax = plt.subplots(figsize=(7, 3), layout="constrained")
for digit in "1234567":
    ax.plot(steps, [own.count(digit) / len(own) for own in openings], label=digit)
ax.set(xlabel="step", ylabel="share of first guesses")
ax.legend(title="first guess", loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# Move the slider to watch the tree thin out, as the branches that lose are given up.

# %%
wb.browse(run, "tree")

# %% [markdown]
# Last, let the model play its likeliest move against each of the seven secrets. Binary search opens
# with 4, and goes on with 2 or 6. A run can also settle on 3 or 5, which wins 6 games in 7: moving
# to 4 pays only once the moves after it are right too.

# %%
policy.temperature = 0
greedy = wb.episodes(env.with_prompts(range(7)).rollout(policy=policy))
print(f"{greedy['reward'].sum():.0f} wins in 7 games")
wb.show_tree(greedy)

# %% [markdown]
# ## Things to try
#
# Run the notebook from the top after each change, so that you start from the untrained model.
#
# - Train with `credit="episode"`. One run of each proves little, so compare them over seeds with
#   `wb.compare`.
# - Set `entropy=0`. Does the model settle on its opening sooner, and is it the right one?
# - Pass `branch="turns"`, so that a group's episodes share their first moves and fork later.
# - Charge 0.1 for each wrong guess. Does `advantage` still agree with the library? If not, mend it
#   with `wb.turn_rewards`.

# %% [markdown]
# ## Exercises
#
# Replace each `...` and run the cell. The check says what is off, if anything. You need to have run
# only the first code cell. If you are stuck, `course.solution(most_wins)` prints an answer.
#
# **1. What is an opening worth?** The secret is one of 1 to `numbers`, and you have `guesses`
# guesses in all. Your first is `opening`, and you play perfectly after it. Return how many of the
# secrets you find.


# %%
def most_wins(opening, numbers, guesses):
    return ...


course.check(most_wins)

# %% [markdown]
# **2. Credit in a game that pays along the way.** `episodes` is a group, with a list of each
# episode's rewards by turn. Return the credit for the first episode's move at turn `t`, counted
# from 0. Count only the rewards that the move could still change, and take the baseline from the
# other episodes that had a turn `t`. There is always at least one.


# %%
def turn_credit(episodes, t):
    return ...


course.check(turn_credit)

# %% [markdown]
# That is the end of the core path. The other notebooks are electives, which you can take in any
# order.
