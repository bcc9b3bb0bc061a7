import math

import pytest
import torch
from torch.testing import assert_close

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from workbench.objectives import preference
from workbench.objectives.preference import DPOLoss
from workbench.wrappers import loading

ASKED = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Name a colour."},
]
PAIRS = [
    {"prompt": "What is 2 + 2?", "chosen": "It is 4.", "rejected": "It is 22, I think."},
    {"prompt": "What is 2 + 2?", "chosen": "4", "rejected": ""},
    {"prompt": ASKED, "chosen": "Red, or else blue.", "rejected": "Seven"},
]


def other_model():
    return wb.TransformersWrapper(tiny_model(seed=1), tiny_tokenizer())


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def test_the_losses_equal_their_formulas():
    ratios, lengths = torch.tensor([[4.0, -2.0]]), torch.tensor([[2, 4]])
    assert preference.sigmoid(ratios, lengths, 0.5) == pytest.approx(math.log(1 + math.exp(-3)))
    assert preference.sigmoid_norm(ratios, lengths, 2) == pytest.approx(math.log(1 + math.exp(-5)))
    assert preference.ipo(ratios, lengths, 0.5) == pytest.approx((2.5 - 1) ** 2)


@pytest.mark.parametrize(
    "options", [{}, {"token_budget": 1}, {"path": "padded", "token_budget": 150}]
)
def test_the_loss_and_its_gradient_equal_the_stock_models_in_any_micro_batches(options):
    model, frozen, tokenizer = tiny_model(), tiny_model(seed=1), tiny_tokenizer()

    def ratio(prompt, reply):
        messages = wb.History(prompt).to_messages()
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor(tokenizer.encode(f"{text}{reply}<|im_end|>"))
        return (plain_log_probs(model, ids) - plain_log_probs(frozen, ids))[-len(reply) - 1 :].sum()

    margins = [ratio(p["prompt"], p["chosen"]) - ratio(p["prompt"], p["rejected"]) for p in PAIRS]
    margins = 0.2 * torch.stack(margins)
    (expected := -margins.sigmoid().log().mean()).backward()

    policy = tiny_policy(temperature=0.5, **options)
    loss = DPOLoss(policy, other_model(), 0.2)
    assert_close(loss(PAIRS), expected)
    metrics = loss.backward(PAIRS)
    assert_close(gradient(policy.model), gradient(model), atol=1e-5, rtol=1e-4)
    assert metrics == pytest.approx(loss.measure(PAIRS), abs=1e-5)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert metrics["margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert metrics["pair_accuracy"] == pytest.approx((margins > 0).float().mean().item())


def test_a_prompt_is_computed_once_for_both_replies():
    pairs = [{"prompt": c * 200, "chosen": "yes", "rejected": "no"} for c in "abc"]
    policy = tiny_policy(token_budget=64)
    DPOLoss(policy, other_model()).backward(pairs)
    assert policy.tokens_computed == 3 * (len("^user\n$\n^assistant\n") + 200 + 5)


def test_an_untrained_policy_ties_with_its_reference():
    policy = tiny_policy()
    metrics = DPOLoss(policy, policy.reference()).backward(PAIRS)
    assert metrics["pair_accuracy"] == 0.5
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "empty"),
        (PAIRS[0], "list of pairs"),
        ([PAIRS[0], {"chosen": "a", "rejected": "b"}], "Pair 1: .*load_pairs"),
        ([PAIRS[0] | {"chosen": "x" * 2000}], "Pair 0: .*context holds 1024"),
    ],
)
def test_a_bad_batch_is_refused(pairs, message):
    with pytest.raises(ValueError, match=message):
        DPOLoss(tiny_policy(), other_model())(pairs)


def test_bad_arguments_are_refused():
    policy, foreign = tiny_policy(), other_model()
    foreign.format.tokenizer.add_tokens(["new"])
    for arguments, message in [
        ((other_model(), 0), "beta"),
        ((other_model(), 0.1, "hinge"), "sigmoid, ipo"),
        ((policy,), "stand still"),
        ((foreign,), "another tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            DPOLoss(policy, *arguments)


# TRL also trains what a template writes after the stop token, so this one writes nothing there.
def trl_sides(tmp_path, name, data, *models, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = tiny_tokenizer(tiny_tokenizer().chat_template.replace("<|im_end|>\n", "<|im_end|>"))
    settings |= dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
    trainer = getattr(trl, f"{name}Trainer")(
        model := tiny_model(),
        *models,
        args=getattr(trl, f"{name}Config")(str(tmp_path), **settings),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return wb.TransformersWrapper(tiny_model(), tokenizer), loss.item(), gradient(model)


def as_messages(pair, **names):
    replies = {key: [{"role": "assistant", "content": pair[old]}] for key, old in names.items()}
    return {"prompt": wb.History(pair["prompt"]).to_messages(), **replies}


@pytest.mark.parametrize("name", preference.LOSSES)
def test_dpo_equals_trls(tmp_path, name):
    data = [as_messages(pair, chosen="chosen", rejected="rejected") for pair in PAIRS]
    policy, loss, expected = trl_sides(tmp_path, "DPO", data, tiny_model(seed=1), loss_type=[name])
    reference = wb.TransformersWrapper(tiny_model(seed=1), policy.format)
    assert DPOLoss(policy, reference, loss=name).backward(PAIRS)["loss"] == pytest.approx(
        loss, 1e-5
    )
    assert_close(gradient(policy.model), expected, atol=1e-5 * expected.abs().max(), rtol=1e-4)


def test_sft_equals_trls(tmp_path):
    data = [as_messages(pair, completion="chosen") for pair in PAIRS]
    policy, loss, expected = trl_sides(tmp_path, "SFT", data)
    rows = [row["prompt"] + row["completion"] for row in data]
    assert wb.SFTLoss(policy, turns="last").backward(rows)["loss"] == pytest.approx(loss, 1e-5)
    assert_close(gradient(policy.model), expected, atol=1e-5, rtol=1e-4)


def test_a_reference_that_would_move_with_the_policy_or_cannot_score_is_refused():
    model = tiny_model()
    twin = wb.TransformersWrapper(model, tiny_tokenizer())
    for trained in (lambda: model, lambda: loading.with_lora(model, 2, seed=0)):
        policy = wb.TransformersWrapper(trained(), tiny_tokenizer())
        with pytest.raises(ValueError, match="stand still"):
            DPOLoss(policy, twin)
        assert DPOLoss(policy, policy.reference())(PAIRS).item() == pytest.approx(0.693, abs=1e-3)
    for reference in (None, "a/name", model):
        with pytest.raises(TypeError, match=r"must be policy\.reference"):
            DPOLoss(policy, reference)


@pytest.mark.parametrize("function", [lambda r, *_: r.mean(), lambda r, *_: -r])
def test_a_loss_function_must_give_one_number_for_each_pair(function):
    policy = tiny_policy()
    with pytest.raises(ValueError, match="one number for each pair"):
        DPOLoss(policy, other_model(), loss=function).backward(PAIRS)
    assert all(weight.grad is None or not weight.grad.any() for weight in policy.parameters())
