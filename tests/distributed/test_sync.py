import copy
from unittest.mock import Mock

import peft
import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from workbench.distributed import sync


def adapted(family="llama", **config):
    config = dict(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False) | config
    return peft.get_peft_model(tiny_model(family), peft.LoraConfig(**config))


@pytest.mark.parametrize(
    "family, config",
    [
        ("llama", {"use_rslora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_lora_is_merged_as_peft_would_and_the_model_is_untouched(family, config):
    model = adapted(family, **config)
    for weight in model.parameters():
        weight.data += 0.01 * weight.requires_grad
    before = copy.deepcopy(model.state_dict())
    wanted = dict(copy.deepcopy(model).merge_and_unload().named_parameters())
    torch.testing.assert_close(dict(sync.weights(model)), wanted)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("config", [{"use_dora": True}, {"target_modules": ["lm_head"]}])
def test_an_adapter_that_cannot_be_merged_is_refused(config):
    with pytest.raises(ValueError, match=r"cannot be\s+merged"):
        list(sync.weights(adapted(**config)))


def test_buckets_keep_to_their_size_and_hold_a_tied_weight_once():
    model, receiver = (policy := tiny_policy()).model, Mock()
    sync.send_weights(policy, receiver, 10_000)
    buckets = [call.args[0] for call in receiver.load_weights.call_args_list]
    assert all(len(b) == 1 or sum(w.nbytes for _, w in b) <= 10_000 for b in buckets)
    assert max(map(len, buckets)) > 1
    names = [name for bucket in buckets for name, _ in bucket]
    assert names == [name for name in model.state_dict() if name != "lm_head.weight"]


def wrapped(model):
    return wb.TransformersWrapper(model, tiny_tokenizer())


def test_a_wrapper_receives_merged_weights_even_after_a_push_that_broke_off():
    policy, sampler = wrapped(adapted()), tiny_policy()
    policy.version = 7
    sampler.load_weights([(n, w + 1) for n, w in sync.weights(sampler.model)][:3])
    assert sync.send_weights(policy, sampler, 10_000) < 1e-4
    merged = copy.deepcopy(policy.model).merge_and_unload()
    torch.testing.assert_close(sampler.model.state_dict(), merged.state_dict())
    assert sampler.version == 7


def test_a_sampler_with_adapters_takes_adapters_but_not_merged_weights():
    policy, sampler = wrapped(adapted()), wrapped(adapted())
    with pytest.raises(ValueError, match="cannot take merged weights"):
        sync.send_weights(policy, sampler)
    sampler.sync(policy)
    torch.testing.assert_close(
        sampler.model.state_dict(), policy.model.state_dict(), rtol=0, atol=0
    )
