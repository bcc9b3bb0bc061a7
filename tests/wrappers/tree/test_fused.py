"""Llama's layer in native kernels, against the model's own code."""

import functools
import sys

import pytest
import torch
from transformers.utils.deprecation import deprecate_kwarg

from tests.tiny import plain_log_probs, tiny_model, tiny_tokenizer
from workbench import TransformersWrapper
from workbench._native import tree as native
from workbench.wrappers import head, kernels
from workbench.wrappers.tree import fused, whole_layer

pytestmark = pytest.mark.skipif(not kernels.HAS_VECTORS, reason="This CPU has no native kernels.")


def model_of(family):
    model, generator = tiny_model(family).eval(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:  # Norms start at 1 and biases at 0, which would hide a missed one.
            weight.data.add_(0.3 * torch.randn(weight.shape, generator=generator))
    return model


def assert_plain(model):
    """Sampling, scoring and gradients are those of the model called on one row at a time."""
    policy = TransformersWrapper(model, tiny_tokenizer(), seed=0, path="tree")
    prompts = [torch.arange(2, 150), torch.arange(2, 9), torch.arange(3, 8)]
    with policy.reusing_activations():
        with policy.session():
            samples = policy.sample(prompts, [5] * 3)
        rows = [torch.cat([p, s.tokens]) for p, s in zip(prompts, samples, strict=True)]
        masks = [torch.arange(len(r)) >= len(p) for r, p in zip(rows, prompts, strict=True)]
        with policy.accumulating():
            scores = torch.cat(policy.log_probs(rows, masks))[torch.cat(masks)]
            scores.sum().backward()
    wanted = torch.cat([plain_log_probs(model, r)[m] for r, m in zip(rows, masks, strict=True)])
    for found in (torch.cat([sample.log_probs for sample in samples]), scores):
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    weights = policy.parameters()
    for weight, gradient in zip(weights, torch.autograd.grad(wanted.sum(), weights), strict=True):
        assert (weight.grad - gradient).norm() <= 1e-4 * gradient.norm() + 1e-5


@pytest.fixture
def called(monkeypatch):
    """The names of the fast paths that have run."""
    names = set()

    def watch(owner, name):
        stock = getattr(owner, name)

        def watched(*args, **kwargs):
            names.add(name)
            return stock(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    for name in ("_norm", "_mlp", "_attention"):
        watch(fused, name)
    watch(whole_layer._Layer, "_linear")
    return names


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_known_families_are_fused_and_exact(family, large, called, monkeypatch):
    monkeypatch.setattr(kernels, "WINS_WHEN_LARGE", large)
    assert_plain(model_of(family))
    assert called == {"_norm", "_mlp", "_attention", "_linear"}


@pytest.mark.parametrize("form", native.forms())
def test_every_form_of_the_kernels_is_exact(form, monkeypatch):
    monkeypatch.setattr(kernels, "current", lambda: native.Kernels(2, form))
    monkeypatch.setattr(kernels, "WINS_WHEN_LARGE", True)
    assert_plain(model_of("qwen3"))


@pytest.mark.parametrize("kept", [0, 1, 99])
def test_the_head_may_keep_some_of_its_logits(kept, monkeypatch):
    monkeypatch.setattr(head._FusedHead, "WORDS", 100)
    monkeypatch.setattr(head, "KEPT", kept * 100 * 15)
    assert_plain(model_of("llama"))


@pytest.mark.parametrize("name", ["rotate_half", "LlamaMLP.forward", "LlamaRMSNorm.forward"])
def test_code_that_a_user_has_replaced_is_run(name, monkeypatch):
    model = model_of("llama")
    *path, name = name.split(".")
    owner = functools.reduce(getattr, path, sys.modules[type(model).__module__])
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *args: stock(*args) * 0.5))
    assert_plain(model)


@pytest.mark.parametrize("path", ["layers.0.mlp.act_fn", "layers.0.self_attn.k_proj", "rotary_emb"])
def test_a_hook_inside_a_layer_is_run(path):
    def halve(_, __, out):
        if isinstance(out, tuple):  # Only one half of each head's angles.
            return tuple(torch.cat([0.5 * x[..., :2], x[..., 2:]], -1) for x in out)
        return 0.5 * out

    model = model_of("llama")
    model.model.get_submodule(path).register_forward_hook(halve)
    assert_plain(model)


def test_an_edited_copy_of_a_forward_is_run_under_the_stock_decorator(monkeypatch):
    model = model_of("llama")
    kind = type(model.model.layers[0].self_attn)

    def forward(self, hidden_states, stock=kind.forward, **rest):  # Only the gradient changes.
        return stock(self, 0.5 * (hidden_states + hidden_states.detach()), **rest)

    monkeypatch.setattr(kind, "forward", deprecate_kwarg("old", "99.0")(forward))
    assert_plain(model)


def test_rotary_angles_can_be_trained():
    model = model_of("llama")
    rotary = model.model.rotary_emb
    rotary.inv_freq = torch.nn.Parameter(rotary._buffers.pop("inv_freq"))
    if not rotary(torch.ones(1), torch.ones(1, 1))[0].requires_grad:
        pytest.skip("This transformers computes the angles without a gradient.")
    assert_plain(model)


def test_a_class_of_your_own_may_have_a_stock_name():
    class LlamaMLP(torch.nn.Tanh):
        def forward(self, x):
            return x.sin()

    model = model_of("llama")
    model.model.layers[0].mlp = LlamaMLP()
    assert_plain(model)


def test_a_matmul_leaves_a_weight_that_fsdp_can_free(monkeypatch):
    monkeypatch.setattr(kernels, "WINS_WHEN_LARGE", True)
    weight = torch.nn.Parameter(torch.ones(4, 3))
    assert kernels.matmul(torch.ones(2, 3), weight.T).eq(3).all()
    assert weight.untyped_storage().resizable()
