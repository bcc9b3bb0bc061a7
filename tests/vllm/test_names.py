"""vLLM's own rules take the names that a sync writes to its model's."""

import sys
from unittest.mock import MagicMock

import pytest

from tests.vllm.setups import save_multimodal, staged


@pytest.mark.usefixtures("model_folder")
def test_qwen3_5s_weights_reach_its_language_model(tmp_path, monkeypatch):
    save_multimodal(tmp_path)
    # The model's module imports image processors, and the CPU build has no torchvision for them.
    for name in ("qwen2_vl.image", "qwen2_vl.video", "qwen3_vl.video"):
        module = f"transformers.models.{name}_processing_{name.partition('.')[0]}"
        monkeypatch.setitem(sys.modules, module, MagicMock())
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForConditionalGeneration

    mapper, names = Qwen3_5ForConditionalGeneration.hf_to_vllm_mapper, list(staged(tmp_path))
    mapped = mapper.apply_list(names)
    assert len(mapped) == len(names) and "language_model.model.norm.weight" in mapped
    assert all(name.startswith("language_model.") for name in mapped)
    # The name that the weight has in the trainer would reach nothing.
    assert mapper.apply_list(["model.norm.weight"]) == ["model.norm.weight"]
