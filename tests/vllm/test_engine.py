"""An engine as a guest in the user's process."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import workbench as wb
from tests.tiny import tiny_tokenizer
from tests.training.setups import ROWS
from tests.vllm.setups import LONG, sampling_gap, small_model
from workbench.cli.main import main

SMALL = {"kv_cache_memory_bytes": 32 << 20}


@pytest.fixture
def start(model_folder):
    started = []

    def start(folder=model_folder):
        started.append(wb.vLLMWrapper.from_pretrained(folder))
        return started[-1]

    yield start
    for wrapper in started:
        wrapper.close()


def test_it_starts_with_the_checkpoint_and_leaves_the_global_generators_alone(start):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    wrapper = start()
    assert states() == before
    wrapper.temperature = 0.7
    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(sampling_gap, [wrapper] * 3, [small_model()] * 3)) < 1e-3
    for wrapper.temperature in (0.001, 2.5):
        with pytest.raises(ValueError, match=r"from 0\.01 to 2"):
            wrapper.sample([LONG], [1])


def test_after_an_interrupt_a_call_returns_only_its_own_results(start, monkeypatch):
    wrapper, steps = start(), []
    engine = wrapper._engine._llm.llm_engine
    runner = engine.model_executor.driver_worker.worker.model_runner
    sample = runner.sample_tokens

    def interrupted(*args):  # In the middle of a step.
        steps.append(signal.raise_signal(signal.SIGINT))
        return sample(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "sample_tokens", interrupted)
        wrapper.sample([LONG] * 5, [100] * 5)
    assert len(steps) == 1
    assert sampling_gap(wrapper, small_model()) < 1e-3


def test_a_new_engine_replaces_the_old_and_takes_untied_weights(start, tmp_path):
    old = start()
    small_model(tie_word_embeddings=False).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    new = start(tmp_path)
    with pytest.raises(RuntimeError, match="closed, or replaced"):
        old.sample([LONG], [1])
    old.close()
    model = small_model(1, tie_word_embeddings=False)
    new.sync(wb.TransformersWrapper(model, tiny_tokenizer()))
    assert sampling_gap(new, model) < 1e-3


def test_the_command_trains_lora_with_an_engine(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "reward.py").write_text("from tests.training.setups import letters")
    flags = f"""train rows.jsonl --model {model_folder} --reward reward.py:letters --out run
        --steps 3 --prompts 2 --max-new-tokens 4 --temperature 0.8 --lora 2 --lr 1e-2 --kl 0.1
        --backend vllm --engine-options"""
    assert main([*flags.split(), json.dumps(SMALL)]) == 0
    run = wb.Run.load("run")
    assert run.config["sampler"] == "vLLMWrapper" and run.metrics[-1]["kl"] > 1e-3
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-3
