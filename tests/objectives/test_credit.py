import math
import random
import warnings
from functools import partial
from itertools import accumulate
from statistics import fmean

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.chat.helpers import Scripted
from tests.objectives.test_grpo import Table, batch_of
from tests.tiny import tiny_policy, tiny_tokenizer
from tests.training.setups import make_env, make_trainer, weights
from workbench.chat.ragged import column, values
from workbench.objectives.credit import by_episode, by_tree, by_turn

NAN = math.nan
PRESETS = ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"]


def written(*rows, groups=None):
    """Episodes from (text, turn rewards). A capital is shown, and a small letter is a reply."""
    masks = [torch.tensor([c.islower() for c in text]) for text, _ in rows]
    starts = [mask.nonzero()[:, 0] for mask in masks]
    rewards = [torch.tensor(own, dtype=torch.float32) for _, own in rows]
    content = {
        "tokens": {"full": column(torch.tensor([*text.encode()]) for text, _ in rows)},
        "masks": {"full": column(masks)},
        "turn_rewards": column(rewards),
        "turn_starts": column(starts),
        "turn_ends": column(own + 1 for own in starts),
        "turns": torch.tensor([len(own) for own in rewards]),
        "reward": torch.tensor([NAN if own.isnan().all() else own.nansum() for own in rewards]),
        "group": torch.tensor(groups or [0] * len(rows)),
    }
    return TensorDict(content, [len(rows)])


def sampled(credit, batch):
    masks = values(batch, ("masks", "full"))
    assert not any(own[~mask].any() for own, mask in zip(credit, masks, strict=True))
    return [own[mask].tolist() for own, mask in zip(credit, masks, strict=True)]


def talking_env(reward=lambda response: float(len(response.encode()) % 3), **options):
    return make_env(reward, user=lambda history: "more", max_turns=2, **options)


def test_a_tree_pools_groups_and_falls_back_to_the_longest_shared_prefix():
    batch = written(
        ("PaXa", [0, 1]), ("PaXb", [0, 0]), ("PaYa", [0, 1]), ("Pb", [0]), groups=[0, 1, 2, 3]
    )
    wanted = [[2 / 3, 1], [-2 / 3, -1], [2 / 3, 1 / 2], [-2 / 3]]
    assert sampled(by_tree(batch), batch) == [pytest.approx(own) for own in wanted]


@pytest.mark.parametrize("credit", [by_turn, by_tree])
def test_a_turn_gets_no_credit_for_an_earlier_reward(credit):
    batch = written(("PaXa", [5, 0]), ("PbXa", [0, NAN]))
    assert sampled(credit(batch), batch) == [[5, 0], [-5, 0]]
    batch["reward"] += torch.tensor([0.0, 1.0])  # A later change is paid in the last turn.
    assert sampled(credit(batch), batch) == [[4, -1], [-4, 1]]


def test_turns_are_discounted_and_compared_within_their_group():
    batch = written(
        ("PaXaXa", [0, 0, 8]), ("PbXa", [1, 2]), ("Pc", [4]), ("Qa", [9]), groups=[0, 0, 0, 1]
    )
    assert sampled(by_turn(batch, gamma=0.5), batch) == [[-1, 2, 6], [-1, -2], [2], [0]]
    with pytest.raises(ValueError, match="gamma must be from 0 to 1"):
        by_turn(batch, gamma=NAN)


@pytest.mark.parametrize("credit", [by_episode, by_turn, by_tree])
def test_equal_unscored_and_lone_episodes_get_exactly_nothing(credit):
    rows = [("Pa", [0.1]), ("PbXa", [NAN, 0.1]), ("PbXb", [0, 0.1]), ("PbXa", [NAN, NAN])]
    for batch in (written(*rows), written(rows[0]), written(rows[3]), written(*rows[::3])):
        assert not torch.cat(credit(batch)).any()
    with pytest.raises(ValueError, match="infinite"):
        credit(written(("Pa", [math.inf]), ("Pb", [0])))


@pytest.mark.parametrize("seed", range(10))
def test_tree_credit_agrees_with_its_definition(seed):
    rng, rows = random.Random(seed), []
    for turns in rng.choices([1, 2, 3], k=12):
        text = "".join(rng.choice("PPQ") + rng.choice("ab") for _ in range(turns))
        rows.append((text, [rng.randrange(4) for _ in range(turns)]))

    def to_go(rewards, turn):
        return [*accumulate(reversed(rewards))][::-1][min(turn, len(rewards) - 1)]

    def advantage(row, turn):
        text, rewards = rows[row]
        for length in range(2 * turn + 1, -1, -1):
            others = [
                r for i, (t, r) in enumerate(rows) if i != row and t[:length] == text[:length]
            ]
            if others:
                return to_go(rewards, turn) - fmean(to_go(other, turn) for other in others)

    batch = written(*rows)
    for row, own in enumerate(sampled(by_tree(batch), batch)):
        assert own == pytest.approx([advantage(row, turn) for turn in range(len(own))])


@pytest.mark.parametrize("preset", PRESETS)
def test_episode_credit_gives_the_same_gradient_bit_for_bit(preset):
    policy = tiny_policy(max_new_tokens=3)
    batch = wb.episodes(talking_env(prompts_per_batch=2).rollout(policy=policy))
    loss, gradients = wb.GRPOLoss(policy, preset), []
    estimator = loss.objective.advantage
    batch["advantage"] = wb.group_advantages(batch["reward"], estimator, group=batch["group"])
    for arguments in ([batch], [batch.exclude("advantage"), by_episode(batch, estimator)]):
        policy.model.zero_grad()
        loss.backward(*arguments)
        gradients.append(torch.cat([weight.grad.flatten() for weight in policy.parameters()]))
    assert gradients[0].any() and torch.equal(*gradients)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_token_is_moved_by_its_own_advantage(preset):
    rows = [[-1.0, -2.0, -1.0], [-3.0]]
    policy, batch = Table(rows, split=[[1], [0]]), batch_of(rows, [9.0, 9.0])
    loss = wb.GRPOLoss(policy, preset)
    loss.backward(batch, [torch.tensor([7.0, 0, 2, -2]), torch.tensor([NAN, 3])])
    mask = torch.tensor([[True] * 3, [True, False, False]])
    wanted = -loss.objective.aggregation(mask)[mask] * torch.tensor([0, 2, -2, 3])
    assert policy.grads == pytest.approx(wanted.tolist())


@pytest.mark.parametrize("aggregation", ["by_token", "by_sequence", "by_constant"])
@pytest.mark.parametrize("surrogate", ["clip", "sequence_clip", "cispo", "reinforce"])
def test_token_advantages_reach_every_surrogate_after_the_policy_has_moved(surrogate, aggregation):
    sampled_at, moves = [[-2.0] * 4, [-3.0] * 2], [[0.5, 0.5, -0.5, 0.1], [2.0, -3.0]]
    advantages = [[1.0, -2.0, -3.0, 4.0], [5.0, -6.0]]
    policy = Table((torch.tensor(moves[row]) + sampled_at[row][0]).tolist() for row in (0, 1))
    parts = getattr(wb.surrogates, surrogate), getattr(wb.aggregations, aggregation)
    wb.GRPOLoss(policy, wb.Objective(surrogate=parts[0], aggregation=parts[1])).backward(
        batch_of(sampled_at, [9.0, 9.0]), [torch.tensor([0.0, *row]) for row in advantages]
    )
    e = math.exp
    # Each token's factor on its advantage: the ratio, or 0 where that has gone far enough.
    factors = {
        "clip": [0, e(0.5), 0, e(0.1), 0, 0],
        "sequence_clip": [0, e(0.15), e(0.15), 0, e(-0.5), 0],
        "cispo": [e(0.5), e(0.5), e(-0.5), e(0.1), 5, e(-3)],
        "reinforce": [1] * 6,
    }[surrogate]
    divisors = {"by_token": [6] * 6, "by_sequence": [8] * 4 + [4] * 2, "by_constant": [2] * 6}
    tokens = zip(factors, advantages[0] + advantages[1], divisors[aggregation], strict=True)
    assert policy.grads == pytest.approx([-f * a / n for f, a, n in tokens], rel=1e-5)


def test_gspo_clips_tokens_by_their_rows_ratio():
    policy, batch = Table([[-0.5, -1.1]]), batch_of([[-1.0, -1.0]], [0.0])
    report = wb.GRPOLoss(policy, "gspo").backward(batch, [torch.tensor([0.0, -1, 1])])
    assert policy.grads == pytest.approx([math.exp(0.2) / 2, 0]) and report["clipped"] == 0.5


@pytest.mark.parametrize(
    ("advantages", "message"),
    [
        ([torch.zeros(3)], "There are 2 episodes"),
        (1.0, "There are 2 episodes"),
        (torch.zeros(2), r"Episode 0 has 3 tokens .* shape \[\]"),
        ([torch.zeros(3), torch.zeros(1)], "Episode 1 has 2 tokens"),
        ([torch.zeros(3), torch.tensor([0, NAN])], "episode 1 is NaN"),
    ],
)
def test_bad_advantages_are_refused(advantages, message):
    rows = [[-1.0, -2.0], [-3.0]]
    with pytest.raises(ValueError, match=message):
        wb.GRPOLoss(Table(rows)).backward(batch_of(rows, [0.0, 0.0]), advantages)


def by_group(batch):
    return [wb.group_advantages(batch["reward"], group=batch["group"])]


def two_envs(groups, same_prompts):
    """The episodes of an env that always pays 1, and of one that always pays 0."""
    policy = Scripted(["a"], wb.ChatFormat(tiny_tokenizer()))
    rows = [[f"{'' if same_prompts else r} {n}" for n in range(groups)] for r in (1, 0)]
    envs = [
        make_env(lambda response, r=r: r, own, prompts_per_batch=groups)
        for own, r in zip(rows, [1.0, 0.0], strict=True)
    ]
    return [wb.episodes(env.rollout(policy=policy)) for env in envs]


@pytest.mark.parametrize("same_prompts", [False, True])
@pytest.mark.parametrize("credit", [by_group, by_episode, by_turn, by_tree])
def test_colliding_group_ids_are_named_with_a_fix_that_works(credit, same_prompts):
    first, second = two_envs(2, same_prompts)
    with pytest.warns(UserWarning, match="have the same group id"):
        credit(torch.cat([first, second]))
    second["group"] += first["group"].max() + 1
    with warnings.catch_warnings(action="error"):
        found = torch.cat(credit(torch.cat([first, second])))
    # A tree pools equal prompts on purpose, whatever their groups.
    assert found.any() == (credit is by_tree and same_prompts)


def test_a_collision_of_single_groups_is_seen_in_their_prompts():
    batch = torch.cat(two_envs(1, same_prompts=False))
    (batch["advantage"],) = by_group(batch)
    for function in (by_episode, by_turn, wb.GRPOLoss(tiny_policy())):
        with pytest.warns(UserWarning, match="different prompts have the same group id"):
            function(batch)
    assert not torch.cat(by_tree(batch)).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("group", [[0, 1, 0, 1], [0, 0, 1, 0, 1, 1], [2, 2, 0, 0, 1, 1]])
def test_shuffled_samples_are_no_collision(group):
    group = torch.tensor(group)
    assert not wb.group_advantages(group.float(), group=group).any()


def test_each_token_keeps_its_credit_through_the_buffer():
    def credit(batch):
        return [tokens % 5 - 2.0 for tokens in values(batch, ("tokens", "full"))]

    def backward(batch, advantages):
        versions.append(batch["policy_version"])
        masks = values(batch, ("masks", "full"))
        for found, wanted, mask in zip(advantages, credit(batch), masks, strict=True):
            assert torch.equal(found, wanted * mask)
        return wb.GRPOLoss.backward(trainer.loss, batch, advantages)

    trainer = make_trainer(env=talking_env(), credit=credit, max_age=1, minibatches=2, passes=2)
    trainer.loss.backward, versions = backward, []
    trainer.train(2, progress=False)
    assert torch.cat(versions).bincount().tolist() == [64, 32]


@pytest.mark.parametrize("options", [{}, dict(minibatches=2, passes=2, max_age=1)])
def test_a_trainer_with_episode_credit_as_a_function_takes_the_same_steps(options):
    trainers = [
        make_trainer(env=talking_env(), credit=credit, **options)
        for credit in ("episode", by_episode)
    ]
    runs = [trainer.train(2, progress=False) for trainer in trainers]
    assert torch.equal(*(weights(trainer.policy) for trainer in trainers))
    assert ["credit" in run.rollout() for run in runs] == [False, True]


@pytest.mark.parametrize(("name", "credit"), [("turn", by_turn), ("tree", by_tree)])
def test_credit_is_stored_and_resumed(name, credit, tmp_path):
    def train(steps, **options):
        trainer = make_trainer(env=talking_env(), **dict(credit=name, max_age=1) | options)
        trainer.train(steps, progress=False)
        return weights(trainer.policy)

    train(1, out=tmp_path)
    with pytest.raises(ValueError, match=f"credit={name}, not episode"):
        train(2, out=tmp_path, resume=True, credit="episode")
    assert torch.equal(train(2, out=tmp_path, resume=True), train(2))
    batch = wb.Run.load(tmp_path).rollout(2)
    stored = torch.cat(values(batch, ("credit", "full")))
    assert stored.any() and torch.equal(stored, torch.cat(credit(batch)))


def test_an_unknown_credit_is_refused():
    with pytest.raises(ValueError, match="credit must be episode, turn, tree or a function"):
        make_trainer(credit="token")


def test_credit_sees_the_overlong_penalty_and_decides_what_dynamic_sampling_keeps():
    def credit(batch, odd):
        seen.append(batch["reward"])
        rows = zip(values(batch, ("masks", "full")), batch["group"], strict=True)
        return [mask * (group % 2 == odd) for mask, group in rows]

    seen = []
    run = make_trainer(lambda response: 1.0, "dapo", credit=partial(credit, odd=1)).train(1, False)
    batch = run.rollout()
    assert (batch["reward"] == 1).all() and seen[0].min() == 0
    trained = [bool(own.any()) for own in values(batch, ("credit", "full"))]
    assert trained == (batch["group"] % 2 == 1).tolist() and run.metrics[0]["grad_norm"] > 0
