import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import workbench as wb
from tests.tiny import WORDS, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import ROWS
from workbench.chat.ragged import pad, values
from workbench.objectives import distillation
from workbench.objectives.distillation import DistillLoss, exact_kl


def make_teacher(family="llama", options=None, **settings):
    model = tiny_model(family, seed=1, **settings)
    return wb.TransformersWrapper(model, tiny_tokenizer(), **options or {})


def sample(policy, **options):
    env = wb.ChatEnv(ROWS, **dict(group_size=4, prompts_per_batch=3) | options)
    return wb.episodes(env.rollout(policy=policy))


def rows_of(batch):
    return values(batch, ("tokens", "full")), values(batch, ("masks", "full"))


def gradient(policy):
    found = torch.cat([weight.grad.flatten() for weight in policy.parameters()])
    policy.model.zero_grad()
    return found


def plain_kls(policy, teacher, tokens, masks, direction):
    """The oracle: each row through the two stock models, with all its logits at once."""
    found = []
    for row, mask in zip(tokens, masks, strict=True):
        both = [each.model(input_ids=row[None]).logits[0, :-1] for each in (policy, teacher)]
        words = min(logits.shape[-1] for logits in both)
        ours, theirs = (
            Categorical(logits=logits[mask[1:], :words] / policy.temperature)
            for logits in (both[0], both[1].detach())
        )
        pair = (ours, theirs) if direction == "reverse" else (theirs, ours)
        found.append(kl_divergence(*pair))
    return torch.cat(found)


def test_the_two_directions_on_a_worked_example():
    student, teacher = torch.tensor([0.5, 0.5]).log(), torch.tensor([0.9, 0.1]).log()
    assert float(exact_kl(student, teacher)) == pytest.approx(0.5108, abs=1e-4)
    assert float(exact_kl(student, teacher, "forward")) == pytest.approx(0.3681, abs=1e-4)


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_a_token_that_both_models_rule_out_adds_nothing(direction):
    student = torch.tensor([0.0, 1.0, -torch.inf], requires_grad=True)
    teacher = torch.tensor([2.0, 0.0, -torch.inf])
    (found := exact_kl(student, teacher, direction)).backward()
    torch.testing.assert_close(found, exact_kl(student[:2], teacher[:2], direction))
    assert student.grad.isfinite().all()


@pytest.mark.parametrize(
    ("direction", "family", "options", "teacher"),
    [
        ("reverse", "llama", {}, {}),
        ("forward", "llama", {"token_budget": 40, "temperature": 0.7}, {"hidden_size": 48}),
        ("reverse", "gemma2", {}, {"family": "cohere", "options": {"token_budget": 20}}),
        ("reverse", "llama", {"path": "padded"}, {"vocab_size": WORDS + 30}),
        ("forward", "qwen3", {"gradient_checkpointing": True}, {"family": "bloom"}),
    ],
)
def test_chunks_agree_with_all_logits_at_once(direction, family, options, teacher, monkeypatch):
    monkeypatch.setattr(distillation, "_CHUNK", 1)
    policy, teacher = tiny_policy(family, **options), make_teacher(**teacher)
    with policy.reusing_activations():
        batch, loss = sample(policy), DistillLoss(policy, teacher, direction)
        report = loss.backward(batch, weight=3)
    found, (tokens, masks) = gradient(policy), rows_of(batch)
    wanted = plain_kls(policy, teacher, tokens, masks, direction)
    assert len(wanted) > 64
    wanted.mean().backward()
    torch.testing.assert_close(found / 3, plain := gradient(policy), atol=1e-5, rtol=1e-3)
    assert report["loss"] == pytest.approx(wanted.mean().item(), rel=1e-4)
    stored = torch.cat(values(batch, ("teacher_kl", "full")))
    torch.testing.assert_close(stored[torch.cat(masks)], wanted.detach(), atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(torch.cat(loss.per_token(batch)), stored, atol=1e-5, rtol=1e-3)
    assert not stored[~torch.cat(masks)].any()
    loss(batch).backward()
    torch.testing.assert_close(gradient(policy), plain, atol=1e-5, rtol=1e-3)
    assert all(weight.grad is None for weight in teacher.model.parameters())


def test_no_more_than_a_chunk_of_logits_is_made_or_kept(monkeypatch):
    monkeypatch.setattr(distillation, "_CHUNK", 1)
    policy, teacher, made, kept = tiny_policy(), make_teacher(), [], []
    batch, loss = sample(policy, group_size=8), DistillLoss(policy, teacher)

    def counted(student, teacher, direction):
        made.extend([len(student), len(teacher)])
        return exact_kl(student, teacher, direction)

    monkeypatch.setattr(distillation, "exact_kl", counted)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        loss(batch)
    assert max(made) == 64 and len(made) > 4
    assert kept and not any(shape[-1:] == (WORDS,) for shape in kept)


def test_an_episode_counts_up_to_a_padding_id_that_the_teacher_lacks():
    model = tiny_model(vocab_size=WORDS + 60)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=8, seed=0)
    batch, teacher = sample(policy), make_teacher()
    tokens, masks = rows_of(batch)
    ends = [next((i for i, token in enumerate(row) if token >= WORDS), None) for row in tokens]
    assert any(ends)
    cut = [
        (t[:end], m[:end]) for t, m, end in zip(tokens, masks, ends, strict=True) if m[:end].any()
    ]
    wanted = plain_kls(policy, teacher, *zip(*cut, strict=True), "reverse").mean()
    torch.testing.assert_close(DistillLoss(policy, teacher)(batch), wanted)


@pytest.mark.parametrize(("direction", "beta"), [("reverse", 1.0), ("forward", 0.0)])
def test_the_loss_and_its_gradient_equal_trls(direction, beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    policy, teacher = tiny_policy(temperature=0.8), make_teacher(hidden_size=48)
    batch = sample(policy)
    ours = DistillLoss(policy, teacher, direction).backward(batch)["loss"]
    found, (tokens, masks) = gradient(policy), rows_of(batch)
    ids, real = pad(tokens)
    models = policy.model, teacher.model.requires_grad_(False)
    states = [m.model(input_ids=ids, attention_mask=real).last_hidden_state[:, :-1] for m in models]
    heads, mask = [model.lm_head.weight for model in models], pad(masks).values[:, 1:]
    theirs, *_ = _chunked_divergence_loss(*states, *heads, mask, beta, temperature=0.8)
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-5)
    torch.testing.assert_close(found, gradient(policy), atol=1e-5, rtol=1e-3)


def test_a_teacher_that_cannot_teach_is_refused():
    policy, other = tiny_policy(), tiny_tokenizer()
    other.add_tokens(["word"])
    with pytest.raises(ValueError, match="another tokenizer"):
        DistillLoss(policy, wb.TransformersWrapper(tiny_model(vocab_size=WORDS + 1), other))
    with pytest.raises(ValueError, match="the policy itself"):
        DistillLoss(policy, policy)
    with pytest.raises(TypeError, match="from_pretrained"):
        DistillLoss(policy, tiny_model())
    with pytest.raises(ValueError, match="direction"):
        DistillLoss(policy, make_teacher(), "backward")
