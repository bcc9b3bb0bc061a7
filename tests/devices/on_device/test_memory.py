"""The memory plan, against what the simulated device counts."""

import gc
import itertools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

import workbench as wb
from tests.tiny import STOP, tiny_model, tiny_policy, tiny_tokenizer
from workbench.wrappers import loading, memory, probe
from workbench.wrappers.tree import chains

GIB = 2**30
# Qwen2.5's sizes: width, inner width, layers, heads, key heads, words, and tied embeddings.
SIZES = {
    "0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "7B": (3584, 18944, 28, 28, 4, 152064, False),
}
NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
NAMES += ("num_key_value_heads", "vocab_size", "tie_word_embeddings")


def rewarded(prompts, **options):
    rewards = itertools.cycle([0.0, 1.0, 0.5])
    env = wb.ChatEnv(prompts, prompts_per_batch=len(prompts), **options)
    return env.append_transform(wb.Reward(lambda: next(rewards)))


@pytest.fixture
def fake(card, monkeypatch):
    """Loads a model of a real size, with fake weights, on a card with so many GiB."""

    def load(name, dtype, frozen):
        config = Qwen2Config(**dict(zip(NAMES, SIZES[name], strict=True)), eos_token_id=STOP)
        card.capacity, capacity = 2**40, card.capacity
        with torch.device("sim"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        card.capacity = capacity
        return model, tiny_tokenizer()

    def make(name, gib, lora=None):
        gc.collect()
        card.is_hollow, card.capacity = True, card.used + gib * GIB
        return wb.TransformersWrapper.from_pretrained(name, lora=lora, max_new_tokens=2, seed=0)

    monkeypatch.setattr(loading, "load", load)
    # Fake tensors have no values that a probe could compare.
    monkeypatch.setattr(probe, "choose_route", lambda *_: probe.Route("tree", linear_head=True))
    return make


@pytest.mark.parametrize(
    ("mode", "name", "lora", "gib"),
    [
        ("cuda", "0.5B", None, 15),
        ("cuda", "0.5B", None, 11),  # This one needs gradient checkpointing.
        ("cuda", "1.5B", 16, 15),
        ("cuda", "7B", 16, 24),
        ("t4", "0.5B", None, 15),
        ("t4", "1.5B", 16, 15),
    ],
)
def test_models_of_real_sizes_fit_as_planned(card, fake, caplog, mode, name, lora, gib):
    if card.mode != mode:
        pytest.skip(f"This is for {mode}.")
    policy = fake(name, gib, lora)
    plan = policy.plan_memory()
    length = min(plan.token_budget, 512) - 24  # With the template, these prompts fill a pass.
    prompts = [chr(65 + row) * length for row in range(max(plan.token_budget // 512, 1))]
    trainer = wb.GRPOTrainer(policy, rewarded(prompts, group_size=2))
    for weight in policy.parameters():
        weight.grad = torch.zeros_like(weight)
    trainer.optimizer.step()  # As in any step but the first, Adam's state is there already.
    card.clear()
    others = card.capacity - gib * GIB
    assert trainer.step()["grad_norm"] > 0
    peak = card.peak - others
    print(f"{name} lora={lora} on {mode}: {plan} The peak was {peak / GIB:.1f} GiB.")
    assert "ran out of memory" not in caplog.text
    assert plan.peak == pytest.approx(peak, rel=0.2)


def test_what_cannot_fit_is_refused_with_what_would(card, fake):
    policy = fake("1.5B", 15)
    with pytest.raises(MemoryError, match=r"(?s)at least 2\d\.\d GiB.*15\.0 GiB.*--lora 16"):
        wb.GRPOTrainer(policy, rewarded(["a"]))
    assert policy.token_budget >= 1024  # It can still score, as a teacher does.


def test_a_model_that_is_larger_than_the_device_is_refused_at_loading(card, tmp_path):
    tiny_policy().save(tmp_path)
    card.capacity = card.used + 50_000
    with pytest.raises(MemoryError, match="Loading this model needs"):
        wb.TransformersWrapper.from_pretrained(tmp_path)


def test_a_frozen_base_is_held_in_bfloat16_where_the_device_has_it(card, tmp_path):
    def dtypes(policy):
        return {(weight.requires_grad, weight.dtype) for weight in policy.model.parameters()}

    base = torch.bfloat16 if card.mode == "cuda" else torch.float32
    tiny_policy().save(tmp_path / "base")
    policy = wb.TransformersWrapper.from_pretrained(tmp_path / "base", lora=2, max_new_tokens=2)
    wb.GRPOTrainer(policy, rewarded(["a"]), out=tmp_path / "run", kl=0.1).train(1, progress=False)
    again = wb.TransformersWrapper.from_pretrained(tmp_path / "run/model")
    assert dtypes(policy) == dtypes(again) == {(False, base), (True, torch.float32)}
    assert all(map(torch.equal, policy.parameters(), again.parameters()))
    asked = wb.TransformersWrapper.from_pretrained(tmp_path / "base", lora=2, dtype="float32")
    assert {dtype for _, dtype in dtypes(asked)} == {torch.float32}


def on_card(model=None, **options):
    model = (model or tiny_model()).to("sim")
    return wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=2, seed=0, **options)


def step_on(card, share=None, **options):
    """One step's trainer and gradient, with this many bytes beside the model and the optimiser."""
    policy = on_card(token_budget=1024, cache_tokens=1024, **options)
    env = rewarded([letter * 100 for letter in "abcdef"], group_size=2)
    trainer = wb.GRPOTrainer(policy, env, kl=0.1, entropy=0.01)
    gc.collect()
    card.clear()
    before = card.used
    if share is not None:
        card.capacity = before + share
    trainer.step()
    gradient = torch.cat([weight.grad.cpu().flatten() for weight in policy.parameters()])
    return policy, gradient, card.peak - before


@pytest.mark.parametrize("path", ["tree", "padded"])
def test_running_out_of_memory_tries_again_with_less_for_the_same_gradient(card, caplog, path):
    _, wanted, peak = step_on(card, path=path)
    policy, found, _ = step_on(card, share=peak // 5, path=path)
    assert "ran out of memory. Trying again" in caplog.text
    assert policy.gradient_checkpointing and policy.token_budget < 1024
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)


def test_when_nothing_is_small_enough_the_user_is_told_and_the_sizes_are_put_back(card):
    policy = on_card(token_budget=1024)
    trainer = wb.GRPOTrainer(policy, rewarded(["a" * 200], group_size=2))
    gc.collect()
    card.capacity = card.used + 100_000
    with pytest.raises(MemoryError, match="one row in each pass"):
        trainer.step()
    assert (policy.token_budget, policy.cache_tokens) == (1024, 32768)


def test_a_student_gives_way_when_its_teacher_runs_out(card):
    def gradient(limit):
        policy, teacher = on_card(token_budget=1024), on_card(tiny_model(seed=1), token_budget=1024)
        env = wb.ChatEnv([x * 100 for x in "abcdef"], prompts_per_batch=6, group_size=1)
        trainer, measure = wb.DistillTrainer(policy, env, teacher), teacher._score_once

        def beside_the_student(*args):
            if policy.token_budget > limit:
                raise torch.OutOfMemoryError("sim out of memory.")
            return measure(*args)

        teacher._score_once = beside_the_student
        trainer.step()
        assert (policy.token_budget, teacher.token_budget) == (limit, 1024)
        return torch.cat([weight.grad.cpu().flatten() for weight in policy.parameters()])

    torch.testing.assert_close(gradient(256), gradient(1024), atol=1e-6, rtol=1e-4)


def test_a_model_with_no_room_for_the_trial_or_a_reference_is_refused(card):
    policy = on_card(token_budget=1024)
    gc.collect()
    card.capacity = card.used + 2000
    with pytest.raises(MemoryError, match="Training this model needs"):
        wb.GRPOTrainer(policy, rewarded(["a"]), kl=0.1)


def test_a_plan_that_is_slow_for_lack_of_memory_is_announced(card, caplog):
    policy = on_card()
    wb.GRPOTrainer(policy, rewarded(["a"]))
    assert "Memory is short" not in caplog.text
    gc.collect()
    card.capacity = card.used + policy.plan_memory().least + 10_000
    wb.GRPOTrainer(policy, rewarded(["a"]))
    assert "Memory is short" in caplog.text and "passes of 64 tokens" in caplog.text


def test_only_what_a_device_holds_or_will_get_counts_against_it(card):
    model = tiny_model().to("sim")
    whole = memory.Needs.of(model, None, False)
    model.model.layers[1].cpu()
    moved = sum(weight.nbytes for weight in model.model.layers[1].parameters())
    assert memory.Needs.of(model, None, False).optimizer == whole.optimizer - 3 * moved
    gc.collect()
    card.capacity = card.used + moved
    memory.refuse_loading(model, model.device)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_padded_path_is_planned_with_all_its_logits(card, family):
    policy = on_card(tiny_model(family, vocab_size=8192), path="padded", token_budget=256)
    plan, rows = policy.plan_memory(), [torch.arange(128) + row for row in range(2)]
    for weight in policy.parameters():
        weight.grad = torch.zeros_like(weight)
    gc.collect()
    card.clear()
    before = card.used
    torch.cat(policy.log_probs(rows, [row > row[0] for row in rows])).sum().backward()
    assert plan.training == pytest.approx(card.peak - before, rel=0.2)


def test_a_lack_of_memory_is_not_remembered_as_a_lack_of_the_kernel(card):
    gc.collect()
    device, card.capacity = torch.zeros(1, device="sim").device, card.used
    with pytest.raises(torch.OutOfMemoryError):
        chains.kernel_agrees(device, torch.float16, 24)


def resume(folder, device, steps, name="base"):
    options = dict(device=device, lora=2, max_new_tokens=2, seed=0)
    policy = wb.TransformersWrapper.from_pretrained(folder / name, **options)
    trainer = wb.GRPOTrainer(policy, rewarded(["a"]), out=folder / "run", resume=steps > 1)
    assert len(trainer.train(steps, progress=False).metrics) == steps


@pytest.mark.parametrize("devices", [("cpu", "sim", "sim"), ("sim", "cpu", "cpu")])
def test_adapters_resume_again_and_again_on_a_base_with_other_bits(tmp_path, devices):
    tiny_policy().save(tmp_path / "base")
    for steps, device in enumerate(devices, 1):
        resume(tmp_path, device, steps)
    tiny_model(seed=1).save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="another model"):
        resume(tmp_path, devices[-1], 4)


def test_adapters_that_the_first_format_kept_on_a_float32_base_resume(card, tmp_path, caplog):
    if card.mode != "cuda":
        pytest.skip("Only a card with bfloat16 holds the base otherwise than that format did.")
    tiny_policy().save(tmp_path / "base")
    resume(tmp_path, "sim", 1)
    for file in (tmp_path / "run").rglob("*.json"):
        record = json.loads(file.read_text())
        if isinstance(record, dict) and "model_digest" in (config := record.get("config", record)):
            del config["rounded_digest"], config["frozen_digest"], config["hardware"]
            config["model_digest"] = "of float32 weights"
            file.write_text(json.dumps(record))
    resume(tmp_path, "sim", 2)
    resume(tmp_path, "sim", 3)
    assert caplog.text.count("cannot be checked") == 1
