import pytest
import torch

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from workbench.chat.history import ChatHistory
from workbench.chat.rollouts import episodes

BY_HAND = {"k1": lambda d: -d, "k2": lambda d: d**2 / 2, "k3": lambda d: d.exp() - 1 - d}


@pytest.fixture(scope="module")
def policy():
    return tiny_policy(max_new_tokens=3, temperature=0.7)


@pytest.fixture(scope="module")
def reference():
    return wb.TransformersWrapper(tiny_model(seed=1), tiny_tokenizer())


def make(*transforms):
    def user(history, row):
        return "More" if len(history) < 2 * row["turns"] else None

    rows = [{"prompt": "Hello", "turns": n} for n in (1, 3, 2)]
    return wb.TransformedEnv(wb.ChatEnv(rows, 1, 3, shuffle=False, user=user), *transforms)


@pytest.mark.parametrize("estimator", BY_HAND)
def test_the_penalty_covers_every_turn_at_the_sampling_temperature(policy, reference, estimator):
    env = make(wb.KLRewardTransform(reference, 0.1, estimator), wb.Reward(lambda: 1.0))
    done = episodes(env.rollout(policy=policy))
    assert done["turns"].tolist() == [1, 3, 2]
    for row in done.unbind(0):
        mask = row["masks", "full"]
        expected = plain_log_probs(reference.model, row["tokens", "full"], 0.7).detach() * mask
        kl = BY_HAND[estimator](expected - row["log_probs", "full"])[mask].sum()
        close = dict(atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(row["ref_log_probs", "full"], expected, **close)
        torch.testing.assert_close(row["rewards", "kl"], kl, **close)
        torch.testing.assert_close(row["reward"], 1 - 0.1 * kl, **close)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("concurrent", [False, True])
def test_kl_alone_does_not_score_an_episode(policy, reference, order, concurrent):
    terms = [wb.KLRewardTransform(reference), wb.Reward(lambda turns: None if turns == 3 else 1)]
    env = make(*terms[::order])
    env.concurrent = concurrent
    rollout = env.rollout(policy=policy)
    assert episodes(rollout)["reward"].isnan().tolist() == [False, True, False]
    assert [node.after for node in env.graph.nodes[:2]] == [{}, {}]
    assert isinstance(rollout["history"], ChatHistory)


def test_a_fresh_reference_has_no_kl_in_a_loop_by_hand(policy):
    env = make(wb.KLRewardTransform(policy.reference()))
    env.bind(policy)
    td = wb.step_mdp(env.step(policy(env.reset())))[1:]
    assert td["history"].response is None
    out = env.step(policy(td))["next"]
    assert out["rewards", "kl"][0].isnan() and abs(out["rewards", "kl"][1]) < 1e-3


def test_misuse_is_named(policy):
    with pytest.raises(ValueError, match="policy itself"):
        make(wb.KLRewardTransform(policy)).bind(policy)
    with pytest.raises(TypeError, match="TransformersWrapper"):
        wb.KLRewardTransform(policy.model)
    with pytest.raises(ValueError, match="'k4'"):
        wb.KLRewardTransform(policy, estimator="k4")
    with pytest.raises(ValueError, match="at least 0"):
        wb.KLRewardTransform(policy, coef=-1)
    other = tiny_tokenizer()
    other.add_tokens(["new"])
    with pytest.raises(ValueError, match="different vocabularies"):
        make(wb.KLRewardTransform(wb.TransformersWrapper(tiny_model(), other))).bind(policy)


def test_a_batch_that_was_sampled_before_the_term_was_appended_is_scored(policy, reference):
    chat = wb.ChatEnv(["Hi"], 2, 1)
    chat.bind(policy)
    sampled = policy(chat.reset())
    out = chat.append_transform(wb.KLRewardTransform(reference)).step(sampled)
    pairs = zip(out["log_probs", "response"], out["next", "ref_log_probs"], strict=True)
    expected = torch.stack([(ours - theirs).sum() for ours, theirs in pairs])
    torch.testing.assert_close(out["next", "rewards", "kl"][:, 0], expected)
