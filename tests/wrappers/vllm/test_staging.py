"""A sync writes the names of the checkpoint that the engine started from."""

from safetensors.torch import load_file
from torch.testing import assert_close

from tests.tiny import tiny_policy
from tests.vllm.setups import save_multimodal, staged


def test_the_text_half_of_a_multimodal_checkpoint_keeps_its_names(tmp_path):
    save_multimodal(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.norm.weight" in stored
    assert_close(staged(tmp_path), {k: w for k, w in stored.items() if ".visual." not in k})


def test_a_text_checkpoint_of_that_family_gains_no_prefix(tmp_path):
    tiny_policy("qwen3_5").save(tmp_path)
    assert_close(staged(tmp_path), load_file(tmp_path / "model.safetensors"))
