"""vLLM loads an exported LoRA run as it is."""

import workbench as wb
from tests.training.setups import ROWS
from tests.vllm.setups import sampling_gap, small_model


def test_an_exported_model_has_the_policys_log_probs(model_folder, tmp_path):
    policy = wb.TransformersWrapper.from_pretrained(model_folder, lora=2, seed=0)
    trainer = wb.SFTTrainer(policy, ROWS, lr=1e-2, warmup=0, out=tmp_path / "run")
    out = wb.export(trainer.train(1, progress=False), tmp_path / "out")
    options = {"kv_cache_memory_bytes": 32 << 20}
    with wb.vLLMWrapper.from_pretrained(out, engine_options=options) as engine:
        assert sampling_gap(engine, policy.model) < 1e-3
        assert sampling_gap(engine, small_model()) > 0.05
