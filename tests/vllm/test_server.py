"""A real server that stalls, dies and comes back."""

import signal

import pytest
import torch

import workbench as wb
from tests.training.setups import letters, make_env, make_trainer, weights
from tests.vllm.setups import LONG, reset, sampling_gap, small_model, small_policy


def test_a_server_that_stalls_times_out_and_can_be_used_again(model_folder, server, served):
    reset(served, small_policy())
    impatient = wb.vLLMWrapper.from_pretrained(model_folder, url=server.url + "/v1/")
    impatient._engine.timeout = 0.5
    server.send(signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError, match=r"no answer in 0\.5 s"):
            impatient.sample([LONG] * 3, [50] * 3)
    finally:
        server.send(signal.SIGCONT)
    served.sync(other := small_policy(seed=5))
    assert sampling_gap(served, other.model) < 1e-3


def test_a_run_outlives_its_server(model_folder, server, served, tmp_path):
    def trainer(reward=letters, **options):
        sampler = wb.vLLMWrapper.from_pretrained(
            model_folder, url=server.url, max_new_tokens=4, retries=1
        )
        env = make_env(reward, prompts_per_batch=2)
        # The server's rounding depends on how requests fall into batches. RLOO has no ratio, so
        # only the sampled tokens reach its gradient, and the weights can be compared exactly.
        return make_trainer(letters, "rloo", small_policy(), env, sampler=sampler, **options)

    whole = trainer()
    whole.train(4, progress=False)
    served.sync(whole.policy)

    def letters_then_kill(response):  # The push after step 2 finds no server.
        if len(cut.run.metrics) == 1:
            server.kill()
        return letters(response)

    letters_then_kill.__name__ = "letters"
    cut = trainer(letters_then_kill, out=tmp_path)
    try:
        with pytest.raises(ConnectionError, match=f"{server.url} cannot be reached"):
            cut.train(4, progress=False)
        assert cut.run.checkpoint_steps == [2]
        assert len(wb.Run.load(tmp_path).metrics) == 2
        with pytest.raises(ConnectionError, match="cannot be reached"):
            served.sample([LONG], [4])
    finally:
        server.kill()
        server.start()

    # It is back with the checkpoint's weights, which must not pass for the trained ones.
    with pytest.raises(RuntimeError, match="no longer has the weights of version 4"):
        served.sample([LONG], [4])
    fresh = wb.vLLMWrapper.from_pretrained(model_folder, url=server.url, temperature=0.7)
    assert sampling_gap(fresh, small_model()) < 1e-3

    resumed = trainer(out=tmp_path, resume=True)
    run = resumed.train(4, progress=False)
    assert [row["reward"] for row in run.metrics] == [row["reward"] for row in whole.run.metrics]
    assert torch.equal(weights(resumed.policy), weights(whole.policy))
    assert not torch.equal(weights(whole.policy), weights(small_policy()))
