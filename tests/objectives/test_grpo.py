import math
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.tiny import tiny_policy
from workbench.chat.ragged import column

NAN = math.nan


class Table:
    """A policy whose log-probs are its weights. A row's first token is its number."""

    version, device, max_new_tokens = 0, "cpu", 4

    def __init__(self, rows, split=None):
        self.rows = [torch.tensor([0.0, *row], requires_grad=True) for row in rows]
        self.split = split

    def log_probs(self, tokens, masks):
        return [self.rows[row[0]] * mask for row, mask in zip(tokens, masks, strict=True)]

    def micro_batches(self, tokens):
        return self.split or [list(range(len(tokens)))] * bool(tokens)

    @property
    def grads(self):
        return [
            g for row in self.rows for g in (row * 0 if row.grad is None else row.grad)[1:].tolist()
        ]


def batch_of(sampled, advantages, masked=(), **tracks):
    def track(rows):
        return {"full": column(torch.tensor([0.0, *row]) for row in rows)}

    lengths = [len(row) + 1 for row in sampled]
    masks = [(torch.arange(n) > 0) & (i not in masked) for i, n in enumerate(lengths)]
    content = {
        "tokens": {"full": column(torch.full((n,), i) for i, n in enumerate(lengths))},
        "masks": {"full": column(masks)},
        "log_probs": track(sampled),
        "advantage": torch.tensor(advantages),
        "turns": torch.ones(len(sampled)),
        "policy_version": torch.zeros(len(sampled)),
    }
    return TensorDict(content | {key: track(rows) for key, rows in tracks.items()}, [len(sampled)])


@pytest.mark.parametrize(
    ("estimator", "wanted"),
    [
        ("mean_only", [1 / 3, 0, -2 / 3, 1 / 3]),
        ("leave_one_out", [1 / 2, 0, -1, 1 / 2]),
        ("z_score", [3**-0.5, 0, -2 * 3**-0.5, 3**-0.5]),
    ],
)
def test_not_scored_is_not_zero(estimator, wanted):
    estimator = getattr(wb.advantages, estimator)
    assert wb.group_advantages([[1, None, 0, 1]], estimator)[0].tolist() == pytest.approx(
        wanted, abs=1e-5
    )
    for flat in ([None, None, 1], [None, None], [3.0], [0.1] * 7, [1e30] * 3):
        assert wb.group_advantages([flat], estimator).tolist() == [[0] * len(flat)]


def test_advantages_of_groups_in_any_order_and_size():
    rewards, group = torch.tensor([1, 5, 0, 7, 9, 2]), torch.tensor([8, 3, 8, 3, 3, 1])
    got = wb.group_advantages(rewards, wb.advantages.mean_only, group=group)
    assert got.tolist() == [0.5, -2, -0.5, 0, 2, 0]
    with pytest.raises(ValueError, match=r"\[groups, size\]"):
        wb.group_advantages(rewards)
    with pytest.raises(ValueError, match=r"\[0, 1\] is infinite"):
        wb.group_advantages([[0, math.inf]])


# Two replies with rewards 1 and 0. The first has ratios 1.25 and 1.5 and the second has 0.9.
OLD = [[-1.0, -2.0], [-1.0]]
NEW = [[-1 + math.log(1.25), -2 + math.log(1.5)], [-1 + math.log(0.9)]]
(A, B), (C,) = NEW
Z = 2**-0.5
BY_HAND = {
    "grpo": (Z * (-1.2 + 0.9) / 2, [0, 0, Z * 0.9 / 2]),
    "dr_grpo": (0.5 * (-2.4 + 0.9) / 8, [0, 0, 0.5 * 0.9 / 8]),
    "dapo": (Z * (-1.25 - 1.28 + 0.9) / 3, [-Z * 1.25 / 3, 0, Z * 0.9 / 3]),
    "gspo": (Z * (-1.0004 + 0.9997) / 2, [0, 0, 0]),
    "cispo": (Z * (-1.25 * A - 1.5 * B + 0.9 * C) / 3, [-Z * 1.25 / 3, -Z * 1.5 / 3, Z * 0.9 / 3]),
    "rloo": ((-A - B + C) / 2, [-0.5, -0.5, 0.5]),
}


@pytest.mark.parametrize("preset", BY_HAND)
def test_each_preset_by_hand(preset):
    loss = wb.GRPOLoss(policy := Table(NEW), preset)
    batch = batch_of(OLD, wb.group_advantages([[1, 0]], loss.objective.advantage)[0].tolist())
    report = loss.backward(batch)
    value, grads = BY_HAND[preset]
    assert report["loss"] == pytest.approx(value, abs=2e-6) == loss(batch).item()
    assert policy.grads == pytest.approx(grads, abs=2e-6)
    assert report["clipped"] == grads.count(0) / 3
    assert report["logprob_gap"] == pytest.approx(math.log(1.5))


def test_gspo_moves_a_row_by_its_geometric_mean_ratio():
    policy = Table(NEW)
    wb.GRPOLoss(policy, "gspo").backward(batch_of(OLD, [-1.0, 1.0]))
    assert policy.grads == pytest.approx([1.875**0.5 / 4] * 2 + [-0.9 / 2])


def test_cispo_keeps_a_gradient_past_its_cap():
    policy = Table([[-1.0]])
    wb.GRPOLoss(policy, "cispo").backward(batch_of([[-9.0]], [1.0]))
    assert policy.grads == [-5]


@pytest.mark.parametrize("kl", [0.0, 0.3])
@pytest.mark.parametrize(
    ("preset", "theirs"),
    [
        ("grpo", dict(loss_type="grpo")),
        ("dr_grpo", dict(loss_type="dr_grpo")),
        ("dapo", dict(loss_type="dapo", epsilon_high=0.28)),
        ("cispo", dict(loss_type="cispo", epsilon_high=5.0)),
        (
            "gspo",
            dict(
                loss_type="grpo",
                importance_sampling_level="sequence",
                epsilon=3e-4,
                epsilon_high=4e-4,
            ),
        ),
    ],
)
def test_each_preset_against_trl(preset, theirs, kl, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    policy = tiny_policy(max_new_tokens=4)
    settings = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        max_completion_length=4,
        use_bias_correction_kl=False,
        **theirs,
    )
    data = Dataset.from_dict({"prompt": ["a"]})
    peer = GRPOTrainer(
        policy.model, lambda **_: [], settings, data, processing_class=policy.tokenizer
    )
    peer.beta, peer.current_gradient_accumulation_steps = kl, 1

    torch.manual_seed(0)
    ids, mask = (
        torch.randint(2, 250, (6, 7)),
        torch.arange(4) < torch.tensor([[4, 1, 3, 2, 4, 4]]).T,
    )
    rows = [row[: 3 + int(n)] for row, n in zip(ids, mask.sum(1), strict=True)]
    masks = [torch.arange(len(row)) >= 3 for row in rows]
    now = wb.pad(policy.log_probs(rows, masks)).values.detach()
    old, reference, advantages = (
        now + 0.3 * torch.randn(6, 7),
        now + torch.randn(6, 7),
        torch.randn(6),
    )

    batch = batch_of([[0]] * 6, advantages.tolist())
    for key, value in dict(
        tokens=rows, masks=masks, log_probs=old, ref_log_probs=reference
    ).items():
        batch[key, "full"] = column(v[: len(row)] for v, row in zip(value, rows, strict=True))
    ours = wb.GRPOLoss(policy, preset, kl=kl)(batch)
    inputs = dict(
        prompt_ids=ids[:, :3],
        prompt_mask=torch.ones(6, 3).long(),
        completion_ids=ids[:, 3:],
        completion_mask=mask.long(),
        advantages=advantages,
        old_per_token_logps=old[:, 3:],
        ref_per_token_logps=reference[:, 3:],
        num_items_in_batch=mask.sum(),
    )
    wanted = peer._compute_loss(policy.model, inputs)
    torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=0)
    grads = [torch.autograd.grad(loss, policy.parameters()) for loss in (ours, wanted)]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=0)


BY_TOKEN = wb.Objective(surrogate=wb.surrogates.reinforce, aggregation=wb.aggregations.by_token)


@pytest.mark.parametrize("aggregation", ["by_token", "by_sequence"])
def test_masked_rows_leave_the_divisor(aggregation):
    rows = [[-1.0] * 2, [-1.0] * 6]
    objective = wb.Objective(
        surrogate=BY_TOKEN.surrogate, aggregation=getattr(wb.aggregations, aggregation)
    )
    loss = wb.GRPOLoss(policy := Table(rows), objective)
    assert loss(batch_of(rows, [1.0, 1.0], masked=[1])) == 1
    with pytest.warns(UserWarning, match="No token"):
        nothing = loss(batch_of(rows, [1.0, 1.0], masked=[0, 1]))
    nothing.backward()
    assert nothing == 0 and policy.grads == [0] * 8


@pytest.mark.parametrize("split", [[[0, 1]], [[0], [1]], [[1], [0]]])
def test_micro_batches_change_nothing(split):
    rows = [[-4.0], [0.0] * 3]
    policy = Table(rows, split)
    assert wb.GRPOLoss(policy, BY_TOKEN).backward(batch_of(rows, [1.0, 1.0]))["loss"] == 1
    assert policy.grads == [-0.25] * 4


@pytest.mark.parametrize("path", ["tree", "padded"])
def test_the_token_budget_and_skipped_rows_change_no_gradient(path):
    whole, cut = tiny_policy(path=path), tiny_policy(path=path, token_budget=10)
    batch = wb.episodes(wb.ChatEnv(["a", "bb", "ccc"], 4, 3).rollout(policy=whole))
    batch["advantage"] = torch.tensor([1.0, -2, 0, 1] + [0] * 4 + [3, -1, -1, -1])
    wb.GRPOLoss(whole)(batch).backward()
    assert wb.GRPOLoss(cut).backward(batch)["rows"] == 7
    assert len(cut.micro_batches(batch["tokens", "full"])) > 3
    torch.testing.assert_close(*([w.grad for w in p.parameters()] for p in (whole, cut)))


def test_the_kl_estimators_by_hand():
    policy, reference = torch.tensor([-1.0]), torch.tensor([-1.5])
    got = [getattr(wb.kl, name)(policy, reference).item() for name in ("k1", "k2", "k3")]
    assert got == pytest.approx([0.5, 0.125, math.exp(-0.5) - 0.5])


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_a_kl_term_in_the_loss_pulls_toward_the_reference(estimator):
    """In expectation over two tokens: a term whose mean gradient is 0 would do nothing."""
    p, q = torch.tensor([0.8, 0.2]), torch.tensor([0.5, 0.5])
    policy = Table(p.log()[:, None].tolist())
    batch = batch_of(p.log()[:, None].tolist(), [0.0, 0.0], ref_log_probs=q.log()[:, None].tolist())
    expectation = wb.Objective(aggregation=lambda mask: p[:, None])
    wb.GRPOLoss(policy, expectation, kl=1.0, kl_estimator=estimator).backward(batch)
    # d log p / d (the first logit) is 0.2 for the first token and -0.8 for the second.
    assert 0.2 * policy.grads[0] - 0.8 * policy.grads[1] > 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("term", ["k1", "k2", "k3", "clip", "sequence_clip", "cispo"])
def test_a_difference_of_200_nats_stays_finite(term, dtype):
    for new, other in [(-201.0, -1.0), (-1.0, -201.0)]:
        new = torch.tensor([[new]], dtype=dtype, requires_grad=True)
        arguments = new, torch.tensor([[other]], dtype=dtype)
        if hasattr(wb.kl, term):
            value = getattr(wb.kl, term)(*arguments)
        else:
            value = getattr(wb.surrogates, term)(
                *arguments, -torch.ones(1, 1), torch.ones(1, 1).bool()
            )
        assert value.isfinite() and torch.autograd.grad(value.sum(), new)[0].isfinite()


def test_what_is_masked_changes_nothing():
    policy = Table([[-1.0], [-201.0]])
    batch = batch_of([[-1.0], [NAN]], [1.0, 1.0], masked=[1], ref_log_probs=[[-1.0], [-1.0]])
    loss = wb.GRPOLoss(policy, kl=1.0)(batch)
    loss.backward()
    assert loss == -1 and policy.grads == [-1, 0]


def test_importance_weights_are_truncated_and_apart_from_the_ratio():
    policy, sampler = Table([[-1.0, -1.0]]), [[-1 - math.log(1.5), -1 - math.log(9)]]
    wb.GRPOLoss(policy, importance_cap=2.0).backward(batch_of(sampler, [1.0]))
    assert policy.grads == pytest.approx([-1.5 / 2, -2 / 2])


def test_the_entropy_bonus():
    table = Table([[-1.0, -3.0]])
    policy = SimpleNamespace(
        device="cpu", log_probs_and_entropy=lambda *rows: (table.log_probs(*rows), [-table.rows[0]])
    )
    assert wb.GRPOLoss(policy, BY_TOKEN, entropy=0.5)(batch_of([[-1.0, -3.0]], [0.0])) == -1


def test_overlong_shaping():
    penalty = wb.Objective(overlong=0.2).overlong_penalty(torch.tensor([10, 80, 90, 100]), 100)
    assert penalty.tolist() == [0, 0, -0.5, -1]


def test_what_a_batch_lacks_is_named():
    batch = batch_of(OLD, [1.0, 0.0])
    with pytest.raises(KeyError, match=r"wb\.score"):
        wb.GRPOLoss(Table(NEW), kl=0.1)(batch)
    with pytest.raises(KeyError, match=r"wb\.group_advantages"):
        wb.GRPOLoss(Table(NEW))(batch.exclude("advantage"))
    with pytest.raises(ValueError, match="a loss for each token"):
        wb.GRPOLoss(Table(NEW), wb.Objective(surrogate=lambda new, *_: new.mean()))(batch)


def test_an_advantage_of_ones_own_sees_the_whole_batch():
    rewards, group = torch.tensor([1.0, 6, 0, 5]), torch.tensor([8, 3, 8, 3])
    assert wb.group_advantages(rewards, lambda r: r - r.mean(), group=group).tolist() == [
        -2,
        3,
        -3,
        2,
    ]


def test_a_surrogate_with_a_term_of_its_own_is_run_where_there_is_no_advantage():
    def anchored(new, old, advantages, mask):
        return wb.surrogates.clip(new, old, advantages, mask) + (new - old) ** 2

    policy = Table([[-1.5]])
    wb.GRPOLoss(policy, wb.Objective(surrogate=anchored)).backward(batch_of([[-1.0]], [0.0]))
    assert policy.grads == [-1]
