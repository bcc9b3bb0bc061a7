"""Two FSDP2 ranks train with a real server as their sampler."""

import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.torchrun import torchrun
from tests.training.setups import make_trainer
from tests.vllm.setups import sampling_gap, small_model


def on_ranks(model, url, out):
    for lora in (None, 2):
        policy = wb.TransformersWrapper.from_pretrained(
            model, device="cpu", lora=lora, max_new_tokens=4, seed=0
        )
        sampler = wb.vLLMWrapper.from_pretrained(
            model, url=url, max_new_tokens=4, bucket_bytes=32 << 10
        )
        trainer = make_trainer(policy=policy, sampler=sampler, warmup=0, out=Path(out, str(lora)))
        trainer.train(3, progress=False)


@pytest.fixture(scope="module")
def runs(model_folder, server_url, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded")
    status, output = torchrun(2, "-m", "tests.vllm.test_sharded", model_folder, server_url, out)
    assert status == 0, output
    return {lora: wb.Run.load(out / str(lora)) for lora in (None, 2)}


@pytest.mark.parametrize("lora", [None, 2])
def test_each_step_is_sampled_with_the_weights_of_the_ranks(runs, lora):
    run = runs[lora]
    assert run.config["ranks"] == 2 and len(run.metrics) == 3
    assert all(row["logprob_gap"] < 1e-3 < row["grad_norm"] for row in run.metrics)


def test_the_server_ends_with_the_saved_model(runs, model_folder, server_url):
    server = wb.vLLMWrapper.from_pretrained(model_folder, url=server_url, seed=0)
    saved = wb.TransformersWrapper.from_pretrained(runs[2].path / "model", device="cpu")
    assert sampling_gap(server, saved.model) < 1e-3
    assert sampling_gap(server, small_model()) > 0.05


if __name__ == "__main__":
    on_ranks(*sys.argv[1:])
