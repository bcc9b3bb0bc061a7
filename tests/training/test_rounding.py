"""A trainer warns when bfloat16 would round a run's updates away, and only then."""

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import make_trainer, weights

WARNING = "bfloat16 will hide"
ROWS = [{"prompt": f"question {i}", "answer": "yes"} for i in range(4)]


@pytest.fixture
def load(tmp_path):
    """Loads a model that was published in bfloat16, as most are."""
    tiny_model().bfloat16().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    return lambda **o: wb.TransformersWrapper.from_pretrained(tmp_path, max_new_tokens=4, **o)


@pytest.mark.parametrize(("lr", "is_hidden"), [(1e-5, True), (2e-3, False)])
def test_the_warning_is_given_when_most_weights_round_back(load, caplog, lr, is_hidden):
    before = weights(policy := load(autocast=torch.bfloat16))
    wb.SFTTrainer(policy, ROWS, batch_size=2, lr=lr, warmup=0).train(2, progress=False)
    unchanged = weights(policy).bfloat16() == before.bfloat16()
    assert (unchanged.float().mean() > 0.5) == is_hidden == (WARNING in caplog.text)


def test_a_sampler_in_bfloat16_counts(load, caplog):
    sampler = load()
    sampler.dtype = torch.bfloat16  # As a vLLM engine reports it.
    make_trainer(policy=load(), sampler=sampler, lr=1e-5).train(1, progress=False)
    assert WARNING in caplog.text


def test_float32_adapters_and_finer_weights_get_no_warning(load, caplog):
    mixed = {"autocast": torch.bfloat16}
    for policy in (load(), load(lora=2, **mixed), tiny_policy(**mixed)):
        wb.SFTTrainer(policy, ROWS, batch_size=2, lr=1e-5).train(1, progress=False)
    assert WARNING not in caplog.text
