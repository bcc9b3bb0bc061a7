"""Whatever is done to a model after it is wrapped, the policy follows its own forward."""

import gc
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

import peft
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import workbench as wb
from tests.tiny import WORDS, plain_log_probs, tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import make_env, make_trainer, untimed, weights
from tests.wrappers.test_families import assert_plain, branching_prompts
from tests.wrappers.tree.test_shortcuts import assert_plain_gradient, sample
from workbench.wrappers import kernels
from workbench.wrappers.tree.model import TreeModel

REINFORCE = wb.Objective(surrogate=wb.surrogates.reinforce, aggregation=wb.aggregations.by_token)


def discourage(_, __, output):
    output.logits = output.logits - 3.0 * (torch.arange(WORDS) % 2)


def replace_spaces(_, args, kwargs):
    if (ids := kwargs.get("input_ids")) is not None:  # No token of the probe's is a space.
        kwargs["input_ids"] = ids.where(ids != tiny_tokenizer().encode(" ")[0], 7)
    return args, kwargs


def double_state(_, __, output):
    output.last_hidden_state = 2 * output.last_hidden_state


def own_forward(module, change):
    stock = module.forward
    module.forward = lambda *args, **kwargs: change(stock(*args, **kwargs))


def own_attention(model):
    def attend(module, query, key, value, *args, **kwargs):  # The trial ends before this begins.
        out, _ = sdpa_attention_forward(module, query, key, value, *args)
        return out * (1 + (kwargs["position_ids"] >= 12))[..., None, None], None

    AttentionInterface.register("late", attend)
    AttentionMaskInterface.register("late", sdpa_mask)
    model.set_attn_implementation("late")


def layer(model):
    return model.get_decoder().layers[0]


CHANGES = {
    "model hook": lambda m: m.register_forward_hook(discourage),
    "model pre-hook": lambda m: m.register_forward_pre_hook(replace_spaces, with_kwargs=True),
    "trunk hook": lambda m: m.model.register_forward_hook(double_state),
    "head hook": lambda m: m.lm_head.register_forward_hook(lambda _, __, out: 2 * out),
    "layer pre-hook": lambda m: layer(m).mlp.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "mixing hook": lambda m: m.model.norm.register_forward_hook(lambda _, __, x: x + x.cumsum(1)),
    "global hook": lambda m: register_module_forward_hook(
        lambda module, _, out: 2 * out if module is m.lm_head else None
    ),
    "own attention": own_attention,
    "soft cap": lambda m: setattr(m.config, "final_logit_softcapping", 0.5),
    "attribute": lambda m: setattr(layer(m).self_attn, "scaling", 2.0),
    "swapped head": lambda m: setattr(m, "lm_head", nn.Sequential(m.lm_head, nn.Tanh())),
    "swapped layer": lambda m: setattr(layer(m).mlp, "act_fn", nn.Tanh()),
    "model forward": lambda m: own_forward(m, lambda out: discourage(0, 0, out) or out),
    "attention forward": lambda m: own_forward(layer(m).self_attn, lambda out: (-out[0], None)),
    "weight": lambda m: layer(m).mlp.up_proj.weight.data.add_(0.1),
    "buffer": lambda m: [buffer.mul_(2) for buffer in m.model.rotary_emb.buffers()],
}
ADAPTER_CHANGES = {
    "disabled": lambda m: m.base_model.disable_adapter_layers(),
    "switched": lambda m: m.set_adapter("other"),
    "rescaled": lambda m: layer(m).mlp.up_proj.set_scale("default", 3.0),
    "wrapper hook": lambda m: m.register_forward_hook(discourage),
}


def gemma():
    return tiny_model("gemma2", final_logit_softcapping=None)


def adapted():
    config = partial(peft.LoraConfig, r=2, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny_model(), config())
    model.add_adapter("other", config())
    model.get_decoder().norm.requires_grad_()  # Something is trained with the adapters off, too.
    return model


@pytest.mark.parametrize("name", [*CHANGES, *ADAPTER_CHANGES])
def test_sampling_and_gradients_follow_a_change(name):
    model = gemma() if name in CHANGES else adapted()
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=4, seed=0)
    loss = wb.GRPOLoss(policy, REINFORCE)
    with policy.reusing_activations(), policy.session(), ExitStack() as hooks:
        before = sample(policy)  # This fills the KV cache and the tape.
        torch.manual_seed(0)
        if hasattr(handle := (CHANGES | ADAPTER_CHANGES)[name](model), "__enter__"):
            hooks.enter_context(handle)
        assert assert_plain_gradient(loss, before)["logprob_gap"] > 1e-3
        assert assert_plain_gradient(loss, sample(policy))["logprob_gap"] < 1e-4
        assert wb.check(policy).ok


def clip(gradient):
    return gradient.clamp(-1e-3, 1e-3)


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("scope", ["module", "global", "weight"])
def test_gradients_follow_a_backward_hook(scope):
    policy = tiny_policy(max_new_tokens=4)
    mlp = layer(policy.model).mlp

    def hook(module, gradients):
        return (clip(gradients[0]),) if type(module) is type(mlp) else None

    register = {
        "module": lambda: mlp.register_full_backward_pre_hook(hook),
        "global": lambda: nn.modules.module.register_module_full_backward_pre_hook(hook),
        "weight": lambda: mlp.up_proj.weight.register_hook(torch.neg),
    }
    with policy.reusing_activations(), register[scope]():
        assert_plain_gradient(wb.GRPOLoss(policy, REINFORCE), sample(policy))


def test_check_fails_a_model_whose_gradients_alone_are_wrong():
    def clip_later(_, __, out):
        if out.requires_grad:
            out.register_hook(clip)

    policy = tiny_policy()
    assert {f.name: f.status for f in wb.check(policy)}["gradients"] == "ok"
    policy.model.model.layers[-1].self_attn.v_proj.register_forward_hook(clip_later)
    policy.model.model.layers[0].register_forward_hook(clip_later)
    with torch.inference_mode():
        assert [f.name for f in wb.check(policy) if f.status == "fail"] == ["gradients"]
    assert all(weight.grad is None for weight in policy.parameters())


def test_a_pruned_layer_is_sampled_with_its_latest_weight(monkeypatch):
    monkeypatch.setattr(kernels, "can_decode", lambda _: kernels.HAS_VECTORS)
    policy = tiny_policy()
    pruned = prune.l1_unstructured(layer(policy.model).mlp.up_proj, "weight", 0.5)
    assert policy.path == "tree"
    pruned.weight_orig.data.mul_(2)
    assert_plain(policy, branching_prompts(), [4] * 5)


@pytest.mark.parametrize("patched", [False, True])
def test_dropout_stays_off_after_train_is_called(patched):
    policy = tiny_policy("gpt2", max_new_tokens=4)
    if patched:  # This forward calls the original's dropout, and not a view's.
        own_forward(policy.model.transformer.h[0].mlp, lambda out: out)
    trainer = make_trainer(policy=policy)
    trainer.step()
    policy.model.train()
    assert trainer.step()["logprob_gap"] < 1e-4
    assert all(module.training for module in policy.model.modules())


def test_a_weight_that_is_frozen_in_mid_run_stands_still_and_is_saved():
    trainer = make_trainer(warmup=0)
    trainer.step()
    weight = layer(trainer.policy.model).mlp.up_proj.weight.requires_grad_(False)
    before = weight.clone()
    trainer.step()
    assert torch.equal(weight, before)
    assert any(saved is weight for saved in trainer.algorithm.state_dict()["weight"].values())


def test_a_reference_keeps_a_hook_on_an_adapters_layer():
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["up_proj"]))
    layer(model).mlp.up_proj.register_forward_hook(lambda _, __, out: 2 * out)
    policy = wb.TransformersWrapper(model, tiny_tokenizer(), max_new_tokens=4)
    assert abs(make_trainer(policy=policy, kl=0.1).step()["kl"]) < 1e-8


def test_banned_tokens_are_never_sampled_and_the_tree_returns_without_the_hook(caplog):
    def ban(_, __, output):
        output.logits = output.logits.masked_fill(torch.arange(WORDS) % 2 == 0, -torch.inf)

    policy = tiny_policy()
    with policy.model.register_forward_hook(ban):
        assert all((s.tokens % 2).all() for s in policy.sample(branching_prompts(), [9] * 5))
        assert {f.name: f.status for f in wb.check(policy)}["prefix tree"] == "note"
        assert caplog.text.count("a hook or a forward of your own") == 1
    assert policy.path == "tree"


def test_a_compiled_model_is_followed_without_being_compiled():
    model = torch.compile(tiny_model(), backend=lambda *_: pytest.fail("it was compiled"))
    policy = wb.TransformersWrapper(model, tiny_tokenizer())
    assert policy.path == "tree" and wb.check(policy).ok
    model.register_forward_hook(discourage)
    with torch.compiler.set_stance("force_eager"):  # The hook runs only if that object is called.
        assert wb.check(policy).ok and policy.path == "padded"


def test_a_hook_on_the_logits_can_stay_on_the_tree():
    policy = tiny_policy(path="tree")
    policy.model.register_forward_hook(discourage)
    assert_plain(policy, branching_prompts(), [4] * 5)


def test_a_hooks_own_state_is_not_hidden_by_a_cache():
    policy, scale, prompt = tiny_policy(), [1.0], torch.arange(2, 30)
    layer(policy.model).mlp.register_forward_hook(lambda _, __, out: out * scale[0])
    with policy.session():
        policy.sample([prompt], [1])
        scale[0] = 3.0
        assert_plain(policy, [prompt], [4])


def test_a_change_that_cannot_be_trained_is_told():
    policy = tiny_policy()
    policy.model.model.norm.register_forward_hook(lambda _, __, out: out + out.flip(1))
    assert not wb.check(policy).ok
    with pytest.raises(ValueError, match="a hook on it is not causal"):
        sample(policy)


def test_the_audit_shows_a_fault_that_sampling_and_training_share(monkeypatch):
    policy = tiny_policy("gpt2")  # It has dropout.
    policy.model.train()

    def gaps():
        with policy.auditing() as found:
            return wb.GRPOLoss(policy).backward(sample(policy))["logprob_gap"], *found

    assert len(gaps()) == 2 and max(gaps()) < 1e-4
    assert all(module.training for module in policy.model.modules())
    stock = TreeModel.hidden
    monkeypatch.setattr(TreeModel, "hidden", lambda *args: 1.1 * stock(*args))
    between_fast_paths, from_plain = gaps()
    assert between_fast_paths < 1e-4 and from_plain > 0.1 and not wb.check(policy).ok


def test_the_audit_shows_a_change_that_no_module_records(monkeypatch):
    policy, row = tiny_policy(), torch.arange(2, 30)

    def sharper(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs | {"scaling": 3.0})

    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", sharper)
    with policy.auditing() as gaps:
        policy.log_probs([row], [row > 9])
    assert gaps[0] > 0.1 and not wb.check(policy).ok


def test_the_audit_draws_no_random_number():
    policy, row = tiny_policy("gpt2"), torch.arange(2, 30)
    policy.model.train()
    policy.model.config.note = "changed"  # So the trial runs too.
    before = torch.get_rng_state(), policy.generator.get_state()
    with policy.auditing() as gaps:
        policy.log_probs([row], [row > 9])
    assert gaps and all(
        map(torch.equal, before, (torch.get_rng_state(), policy.generator.get_state()))
    )


def test_a_late_fault_is_told_by_a_learners_first_audit(monkeypatch, caplog):
    trainer, stock = make_trainer(), type(layer(tiny_model()).self_attn).forward
    batch = sample(trainer.policy)

    def forward(self, *args, **kwargs):  # Differs from place 12 on, and only off the tree.
        out, _ = stock(self, *args, **kwargs)
        late = kwargs["position_ids"][..., None] >= 12
        return out * (1 + late * (self.config._attn_implementation == "sdpa")), None

    monkeypatch.setattr(type(layer(trainer.policy.model).self_attn), "forward", forward)
    with trainer.algorithm.auditing() as gaps:
        assert trainer.loss.backward(batch)["logprob_gap"] < 1e-4
    assert gaps[0] > 0.1 and "the fast path leaves out" in caplog.text


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_is_the_same_inside_a_mode_without_gradients(mode):
    options = dict(kl=0.1, warmup=0, minibatches=2)
    plain, policy = make_trainer(**options), tiny_policy(max_new_tokens=4)
    plain.train(3, progress=False)
    with mode():
        inside = make_trainer(policy=policy, **options)
        inside.train(2, progress=False)
    assert untimed(inside.train(3, progress=False)) == untimed(plain.run)
    assert torch.equal(weights(policy), weights(plain.policy))


def test_training_learns_inside_the_users_autocast():
    trainer = make_trainer(env=make_env(group_size=8), warmup=0, minibatches=2)
    with torch.autocast("cpu", torch.bfloat16):
        rewards = [row["reward"] for row in trainer.train(20, progress=False).metrics]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3


@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_a_session_outlasts_a_mode_of_torchs(mode):
    policy, prompt = tiny_policy(), torch.arange(2, 30)
    policy.model.config.note = "changed"  # So the model is tried again, in that mode.
    with policy.session():
        with mode():
            policy.sample([prompt], [9])
        (reply,) = policy.sample([prompt[:20]], [3])
    wanted = plain_log_probs(policy.model, torch.cat([prompt[:20], reply.tokens]))[20:]
    torch.testing.assert_close(reply.log_probs, wanted)
    assert policy.path == "tree"


def test_activations_are_kept_until_the_last_holder_leaves():
    policy = tiny_policy(max_new_tokens=4)
    old, new = make_trainer(policy=policy), make_trainer(policy=policy)
    old.step(), new.step()
    tape = policy._tape
    del old
    gc.collect()
    assert policy._tape is tape and tape.holders == 1 and tape._stores
    new.train(2, progress=False)
    assert policy._tape is None and not tape._stores


def test_blocks_nest_and_two_trainers_can_take_turns(monkeypatch):
    def in_turns():
        policy = tiny_policy(max_new_tokens=4)
        trainers = [make_trainer(policy=policy, seed=seed, lr=1e-3) for seed in (0, 1)]
        with policy.reusing_activations():
            with policy.reusing_activations():
                rows = [trainer.step() for trainer in trainers * 2]
            trainers[0].train(3, progress=False)
            rows.append(trainers[1].step())
        return [row["grad_norm"] for row in rows]

    reused = in_turns()
    monkeypatch.setattr(wb.TransformersWrapper, "_takes_shortcuts", lambda _: False)
    assert reused == pytest.approx(in_turns(), rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="Only glibc has a reserve.")
def test_training_leaves_a_limited_address_space_alone():
    program = """if True:
        import os, resource, torch
        from tests.training.setups import make_trainer
        trainer = make_trainer()
        used = lambda: int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        before = used()
        resource.setrlimit(resource.RLIMIT_AS, (before + (3 << 30), resource.RLIM_INFINITY))
        assert trainer.step()["grad_norm"] > 0 and used() - before < 1 << 30
        torch.empty(2 << 30, dtype=torch.uint8)
    """
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # Each thread reserves some space too.
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=env, cwd=Path(__file__).parents[2]
    )
