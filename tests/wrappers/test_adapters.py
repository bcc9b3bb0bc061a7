"""LoRA with each of peft's options trains, saves, loads and resumes, or is refused."""

import shutil
import socket

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, T5Config, T5ForConditionalGeneration

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import make_trainer, untimed, weights
from workbench.wrappers import loading

load = wb.TransformersWrapper.from_pretrained
ROW = torch.arange(2, 40)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a hub was asked"))


def store(folder, tied=False):
    loading.save(tiny_model(tie_word_embeddings=tied), tiny_tokenizer(), folder)
    return folder


def lora(**options):
    return peft.LoraConfig(**dict(r=2, target_modules=["q_proj", "down_proj"]) | options)


def scores(policy):
    return policy.log_probs([ROW], [ROW > 2])[0].detach()


def with_options(**options):
    return lambda base: load(base, device="cpu", lora=lora(**options), max_new_tokens=4, seed=0)


def by_hand(build):
    def make(base):
        torch.manual_seed(0)
        model = build(AutoModelForCausalLM.from_pretrained(base))
        return wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=4, seed=0)

    return make


def trained(model):
    return peft.get_peft_model(model, lora(init_lora_weights=False))


def stacked(model):
    model = trained(model)
    model.add_adapter("second", lora())
    model.base_model.set_adapter(["default", "second"])
    return model


def from_saved_adapters(base, **options):
    by_hand(trained)(base).save(base.parent / "sft")
    return load(base.parent / "sft", device="cpu", max_new_tokens=4, seed=0, **options)


# name: (how to make the policy, whether its adapters are saved alone)
CASES = {
    "dora": (with_options(use_dora=True), True),
    "rslora": (with_options(use_rslora=True), True),
    "pissa": (with_options(init_lora_weights="pissa"), True),
    "olora": (with_options(init_lora_weights="olora"), True),
    "bias and dropout": (with_options(lora_dropout=0.5, lora_bias=True), True),
    "fast pissa": (with_options(init_lora_weights="pissa_niter_2"), False),
    "saved head": (with_options(modules_to_save=["lm_head"]), True),
    "saved head, tied": (with_options(modules_to_save=["lm_head"]), True),
    "tokens": (with_options(trainable_token_indices=[5, 70, 71]), True),
    "tokens, tied": (with_options(trainable_token_indices=[5, 70, 71]), True),
    "embeddings, tied": (with_options(target_modules=["embed_tokens", "lm_head"]), True),
    "all at once, tied": (
        with_options(
            init_lora_weights="pissa_niter_2",
            trainable_token_indices=[5, 70],
            modules_to_save=["norm"],
        ),
        False,
    ),
    "pissa by hand": (
        by_hand(lambda m: peft.get_peft_model(m, lora(init_lora_weights="pissa"))),
        False,
    ),
    "saved adapters": (from_saved_adapters, True),
    "new on saved adapters, tied": (lambda base: from_saved_adapters(base, lora=2), False),
    "adapter on an adapter": (by_hand(stacked), False),
    "another name": (by_hand(lambda model: peft.get_peft_model(model, lora(), "mine")), False),
    "merged base, tied": (
        by_hand(lambda model: peft.get_peft_model(trained(model).merge_and_unload(), lora())),
        False,
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", CASES)
def test_it_trains_with_a_kl_term_reloads_and_resumes(name, tmp_path):
    (make, alone), base = CASES[name], store(tmp_path / "base", "tied" in name)
    whole = make_trainer(policy=make(base), kl=0.1, warmup=0)
    start = scores(whole.policy)
    run = whole.train(3, progress=False)
    assert abs(run.metrics[0]["kl"]) < 1e-8 and run.metrics[-1]["kl"] > 1e-6
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4
    torch.testing.assert_close(scores(whole.reference), start)

    for steps in (2, 3):
        options = dict(kl=0.1, warmup=0, out=tmp_path / "run", resume=steps == 3)
        resumed = make_trainer(policy=make(base), **options)
        resumed.train(steps, progress=False)
    assert torch.equal(weights(resumed.policy), weights(whole.policy))
    assert untimed(resumed.run) == untimed(run)

    wanted = plain_log_probs(whole.policy.model.eval(), ROW)
    again = load(tmp_path / "run" / "model", device="cpu")
    torch.testing.assert_close(scores(again), wanted, atol=3e-5, rtol=0)
    assert (tmp_path / "run" / "model" / "adapter_config.json").exists() == alone
    if alone:  # They can be trained further, and saved again.
        assert len(again.parameters()) == len(whole.policy.parameters())
        again.save(tmp_path / "again")
        torch.testing.assert_close(scores(load(tmp_path / "again", device="cpu")), scores(again))
    else:
        assert list((tmp_path / "run" / "model" / "adapters").rglob("adapter_config.json"))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (by_hand(lambda model: trained(trained(model))), r"Call merge_and_unload\(\)"),
        (with_options(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "Activated LoRA"),
        (lambda base: load(base, lora=0), "or None, to train every weight"),
    ],
)
def test_it_is_refused_with_the_fix(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make(store(tmp_path / "base"))


def test_a_reference_tells_when_a_merge_would_move_it(tmp_path):
    policy = by_hand(trained)(store(tmp_path))
    reference, wanted = policy.reference(), scores(policy)
    policy.model.merge_adapter()
    torch.testing.assert_close(scores(policy), wanted, atol=3e-5, rtol=0)
    with pytest.raises(ValueError, match=r"Call unmerge_adapter\(\)"):
        scores(reference)
    with pytest.raises(ValueError, match=r"unmerge_adapter\(\)"):
        make_trainer(policy=policy).step()
    policy.model.unmerge_adapter()
    torch.testing.assert_close(scores(reference), wanted, atol=3e-5, rtol=0)


def test_a_reference_that_would_call_the_policys_layers_is_refused():
    policy = tiny_policy()
    mlp = policy.model.model.layers[0].mlp
    mlp.forward = lambda x, stock=mlp.forward: 2 * stock(x)
    with pytest.raises(ValueError, match="a reference would move"):
        policy.reference()


@pytest.mark.parametrize("relative", [False, True])
def test_a_base_that_has_moved_is_named(relative, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = with_options(init_lora_weights=False)(store("base" if relative else tmp_path / "base"))
    policy.save("model")
    shutil.move("base", "moved")
    with pytest.raises(ValueError, match=r"(?s)base model '.*/base'.*base_model_name_or_path"):
        load("model")
    config = tmp_path / "model" / "adapter_config.json"
    config.write_text(config.read_text().replace('/base"', '/moved"'))
    torch.testing.assert_close(scores(load("model", device="cpu")), scores(policy))


def test_a_checkpoint_is_not_taken_for_a_model(tmp_path):
    make_trainer(out=tmp_path).train(1, progress=False)
    with pytest.raises(ValueError, match=r"model_folder\(step\)"):
        load(next((tmp_path / "checkpoints").glob("step-*")))


def test_an_encoder_decoder_and_a_huge_budget_are_refused(tmp_path):
    model = T5ForConditionalGeneration(T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1))
    model.save_pretrained(tmp_path)
    for make in (lambda: load(tmp_path), lambda: wb.TransformersWrapper(model, tiny_tokenizer())):
        with pytest.raises(ValueError, match="t5 model is an encoder-decoder"):
            make()
    with pytest.raises(ValueError, match="token_budget must be at most 1000000000,"):
        load(tmp_path, token_budget=10**10)  # Before the model is read.


def test_a_quoted_error_has_no_escape_codes():
    assert loading.brief(OSError("\x1b[1mLOAD\x1b[0m \x1b[38;5;208mREPORT\x1b[0m")) == "LOAD REPORT"
