import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.chat.helpers import Scripted
from tests.envs.chat.games import Dice
from tests.tiny import plain_log_probs, tiny_model, tiny_policy
from tests.torchrun import torchrun
from tests.training.setups import make_env, make_trainer, weights
from workbench.chat.branching import branched
from workbench.chat.ragged import values
from workbench.cli.main import main
from workbench.distributed import ranks
from workbench.envs.chat.game import GameEnv
from workbench.runs.metrics import of_episodes
from workbench.training.rollouts import Rollouts

pytestmark = pytest.mark.filterwarnings("error:The env is not repeatable")


def talk(user=lambda history: "more", **options):
    return make_env(user=user, **dict(group_size=8, prompts_per_batch=2, max_turns=3) | options)


def asked(policy):
    return [len(prompts) for prompts in policy.seen]


@pytest.mark.parametrize(("width", "samples"), [(2, [4, 8, 16]), (3, [6, 16, 16])])
def test_each_turn_divides_the_branches(width, samples):
    policy = Scripted(["same"])
    batch = wb.episodes(talk().rollout(policy=branched(policy, width=width)))
    assert asked(policy) == samples and len(batch) == 16
    assert of_episodes(batch)["sampled_tokens"] == 5 * sum(samples)


def test_rows_that_are_told_different_things_go_their_own_ways():
    policy, numbers = Scripted(["same"]), count()
    with pytest.warns(UserWarning, match="The env is not repeatable"):
        talk(lambda history: str(next(numbers))).rollout(policy=branched(policy))
    assert asked(policy) == [4, 16, 16]


@pytest.mark.parametrize(("turn", "samples"), [(0, [4, 4]), (1, [2, 4])])
def test_a_game_that_ignores_its_seed_is_named(turn, samples):
    class Careless:
        def reset(self, seed):
            return str(turn or next(numbers)), {}

        def step(self, reply):
            return str(next(numbers)), 0, False, False, {}

    policy, numbers = Scripted(["same"]), count()
    with pytest.warns(UserWarning, match="The env is not repeatable"):
        GameEnv(Careless, 4, 1, max_turns=2).rollout(policy=branched(policy))
    assert asked(policy) == samples


def test_a_branch_goes_on_through_a_tool_call():
    call = '<tool_call>\n{"name": "calculator", "arguments": {"expression": "6*7"}}\n</tool_call>'
    policy = Scripted([call, "done"])
    policy.format.inline_tools = True
    env = wb.ChatEnv(["Go"], 8, 1, tools=[wb.calculator])
    batch = wb.episodes(env.rollout(policy=branched(policy)))
    assert asked(policy) == [2, 4]
    assert [history[-2].content for history in batch["history", "full"]] == ["42"] * 8


@pytest.mark.parametrize("path", ["tree", "padded"])
def test_a_fork_at_a_token_samples_only_what_follows_it(path, monkeypatch):
    policy, drawn = tiny_policy(max_new_tokens=5, path=path), []
    plain = wb.episodes(talk().rollout(policy=policy))
    tracks = zip(plain["entropy", "full"], plain["masks", "full"], strict=True)
    threshold = float(torch.cat([track[mask] for track, mask in tracks]).quantile(0.7))
    sample = policy.sample

    def counting(*arguments):
        samples = sample(*arguments)
        drawn.extend(len(each.tokens) for each in samples)
        return samples

    monkeypatch.setattr(policy, "sample", counting)
    batch = wb.episodes(talk().rollout(policy=branched(policy, "tokens", entropy=threshold)))
    row = of_episodes(batch)
    assert row["sampled_tokens"] == sum(drawn) < row["response_tokens"] * len(batch)
    assert row["response_tokens"] <= 15
    forks = 0
    views = ("tokens", "masks", "log_probs", "entropy", "branch")
    for tokens, mask, scores, entropy, branch in zip(
        *(values(batch, (view, "full")) for view in views), strict=True
    ):
        torch.testing.assert_close(scores, plain_log_probs(policy.model, tokens) * mask)
        inside = mask[1:] & mask[:-1] & (branch.diff() != 0)
        assert torch.equal(branch != 0, mask) and (entropy[1:][inside] >= threshold).all()
        forks += int(inside.sum())
    assert forks


@pytest.mark.parametrize("make", [talk, lambda: GameEnv(Dice, 8, 2)], ids=["chat", "game"])
@pytest.mark.parametrize("branch", ["turns", partial(branched, at="tokens", width=3)])
def test_a_trainer_branches_and_resumes(branch, make, tmp_path):
    def train(steps, **options):
        options = dict(credit="tree", branch=branch, max_age=1, minibatches=2) | options
        trainer = make_trainer(env=make(), **options)
        return trainer.train(steps, progress=False).metrics[-1], weights(trainer.policy)

    row, _ = train(1, out=tmp_path)
    assert row["sampled_tokens"] < row["response_tokens"] * row["episodes"]
    assert row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0
    with pytest.raises(ValueError, match=r"has branch=.*, not None"):
        train(2, out=tmp_path, resume=True, branch=None)
    assert torch.equal(train(2, out=tmp_path, resume=True)[1], train(2)[1])


@pytest.mark.parametrize("at", ["turns", "tokens"])
def test_the_gradient_of_a_tree_is_the_sum_over_its_rows_in_the_plain_model(at):
    policy, model = tiny_policy(max_new_tokens=3), tiny_model()
    with policy.reusing_activations():
        batch = wb.episodes(talk(prompts_per_batch=1).rollout(policy=branched(policy, at)))
        credit = wb.credit.by_tree(batch)
        wb.GRPOLoss(policy, "rloo").backward(batch, credit)
    rows = zip(values(batch, ("tokens", "full")), credit, strict=True)
    (-sum(plain_log_probs(model, tokens) @ own for tokens, own in rows) / 8).backward()
    for found, wanted in zip(policy.parameters(), model.parameters(), strict=True):
        assert wanted.grad.any()
        torch.testing.assert_close(found.grad, wanted.grad, atol=1e-5, rtol=1e-3)


def test_the_command_branches_a_game_and_resumes_with_its_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_policy().save("model")
    Path("game.py").write_text("from tests.envs.chat.games import Dice\nclass Own(Dice): ...")
    flags = "--model model --game game.py:Own --prompts 1 --max-new-tokens 2 --eval-games 0"
    assert main(f"train {flags} --credit tree --branch turns --steps 1 --out run".split()) == 0
    assert main(["train", "--resume", "--out", "run", "--steps", "2"]) == 0
    run = wb.Run.load("run")
    assert run.config["branch"] == "turns"
    assert [row["sampled_tokens"] for row in run.metrics] == [2 * (2 + 4 + 8)] * 2


def test_branching_with_episode_credit_is_warned_of(caplog):
    make_trainer(env=talk(), branch="turns", credit="turn")
    assert "Episode credit" not in caplog.text
    make_trainer(env=talk(), branch="turns")
    assert "Episode credit compares a branch with its own rows" in caplog.text


def test_what_cannot_branch_is_refused():
    class Blind(Scripted):
        def sample(self, prompts, max_new_tokens):
            samples = super().sample(prompts, max_new_tokens)
            return [wb.Sample(each.tokens, each.log_probs, "stop") for each in samples]

    class Elsewhere(wb.GRPOTrainer):
        def make_source(self, *arguments):
            return type("Far", (Rollouts,), {"draw": lambda self: None})(*arguments)

    policy = Blind(["a"])
    assert len(talk().rollout(policy=branched(policy))) == 16
    faults = {
        "needs their entropy": lambda: talk().rollout(policy=branched(policy, "tokens")),
        "an env's groups": lambda: branched(policy)(
            TensorDict(text={"prompt": ["a"]}, batch_size=[1])
        ),
        "width": lambda: branched(policy, width=1),
        "entropy must be": lambda: branched(policy, entropy=float("nan")),
        "needs a ChatPolicy": lambda: branched(lambda td: td),
        "'turns' or 'tokens', not at True": lambda: make_trainer(branch=True),
        "one turn cannot branch": lambda: make_trainer(branch="turns"),
        "not a branched sampler": lambda: make_trainer(sampler=branched(tiny_policy())),
        "in this process": lambda: Elsewhere(tiny_policy(), talk(), branch="turns"),
    }
    for message, fault in faults.items():
        with pytest.raises((ValueError, TypeError), match=message):
            fault()


@pytest.mark.parametrize(
    ("name", "value"), dict(temperature=0.5, max_new_tokens=3, generator=torch.Generator()).items()
)
def test_a_branched_policy_shares_the_settings_of_its_policy(name, value):
    policy = Scripted(["a"])
    setattr(branched(policy), name, value)
    assert getattr(policy, name) == getattr(branched(policy), name) == value


def test_evaluation_samples_independently():
    policy = Scripted(["a"])
    wb.evaluate(branched(policy), talk(), ["held out"], samples=4, warn=False)
    assert asked(policy) == [4, 4, 4]


def test_each_row_of_a_branch_plays_its_own_game():
    class Sum:
        def reset(self, seed):
            self.total = 0
            return "Say a number.", {}

        def step(self, reply):
            self.total += int(reply)
            return "Again.", self.total, False, False, {}

    numbers = count(1)
    policy = Scripted(lambda prompt: str(next(numbers)))
    rollout = GameEnv(Sum, 4, 1, max_turns=2).rollout(policy=branched(policy))
    assert [own.tolist() for own in wb.turn_rewards(rollout)] == [[1, 4], [1, 5], [2, 7], [2, 8]]
    # The first turn is measured against the other branch, and the second against the sibling.
    batch = wb.episodes(rollout)
    credit = wb.credit.by_tree(batch)[0][batch["turn_starts"][0]]
    assert credit.tolist() == [5 - 9.5, 4 - 5]


def test_a_mixture_of_envs_branches():
    env = wb.MixedEnv(a=talk(rows=["a"]), b=talk(rows=["b"], max_turns=2))
    row = make_trainer(env=env, credit="tree", branch="turns").train(1, False).metrics[0]
    assert row["sampled_tokens"] < row["response_tokens"] * row["episodes"]


def trained_on_a_tree():
    def credit(batch):
        assert all(values(batch, ("text", "full")))  # Only the first rank has the text.
        return wb.credit.by_tree(batch)

    trainer = make_trainer(env=talk(), credit=credit, branch="turns", minibatches=2, lr=1e-3)
    rows = trainer.train(2, progress=False).metrics
    return [[row[key] for key in ("reward", "sampled_tokens", "grad_norm")] for row in rows]


def test_two_ranks_train_on_a_tree_as_one_process_does(tmp_path):
    code, output = torchrun(2, "-m", "tests.chat.test_branching", tmp_path / "found.pt")
    assert code == 0, output
    found = torch.load(tmp_path / "found.pt")
    torch.testing.assert_close(found, trained_on_a_tree(), rtol=1e-3, atol=0)


if __name__ == "__main__":
    found = trained_on_a_tree()
    if ranks.rank() == 0:
        torch.save(found, sys.argv[1])
