"""When an engine sleeps and wakes. vLLM cannot sleep on a CPU, so a mock stands in for it."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.tiny import tiny_model, tiny_policy, tiny_tokenizer
from tests.training.setups import HELD_OUT, correct, make_env, make_trainer
from workbench.distributed import sync
from workbench.wrappers.vllm import sizing, versions

GIB = 2**30
ROOM = sizing.Room(free=10 * GIB, held=0, total=16 * GIB)
PROMPT = [torch.tensor([5, 6])]


class LLM:
    """Fails wherever vLLM 0.32 would fail, hang, or ignore the call with a warning."""

    def __init__(self, name, **options):
        # As in request_memory, of v1/worker/utils.py.
        assert options.get("gpu_memory_utilization", 0.92) * ROOM.total <= ROOM.free
        self.options, self.model, self.llm_engine = options, tiny_model(), self
        self.model_config = SimpleNamespace(dtype=torch.float32, max_model_len=512)
        self.engine_core, self.output_processor = self, SimpleNamespace(request_states={})
        self.asleep, self.calls, self.queue, self.has_room = set(), [], [], True

    def sleep(self, level):
        assert self.options["enable_sleep_mode"] and "weights" not in self.asleep
        assert not self.queue, "Sleep aborts requests."
        if level == 2:
            self.model = tiny_model(seed=99)
        self.asleep = {"weights", "kv_cache"}
        self.calls.append("sleep")

    def wake_up(self, tags):
        assert self.asleep.issuperset(tags)
        if not self.has_room and "kv_cache" in tags:
            raise RuntimeError("CUDA Error: out of memory at csrc/cumem_allocator.cpp")
        self.asleep -= set(tags)
        self.calls += tags

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and "weights" not in self.asleep, "They are unmapped."
        for file in Path(kwargs["weights_path"]).iterdir():
            self.model.load_state_dict(load_file(file), strict=False)
        self.calls.append("reload")

    def reset_prefix_cache(self):
        return True

    def shutdown(self):
        assert not self.asleep, "Sleeping memory would be unmapped twice."

    def enqueue(self, prompts, settings, use_tqdm):
        self.queue = list(zip(prompts, settings, strict=True))

    def has_unfinished_requests(self):
        return bool(self.queue)

    def step(self):
        assert not self.asleep, "The scheduler is paused until all is awake."
        self.calls.append("run")
        queue, self.queue = self.queue, []
        return [self._answer(n, p["prompt_token_ids"], s) for n, (p, s) in enumerate(queue)]

    @torch.no_grad()
    def _answer(self, number, prompt, settings):
        scores = self.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        drawn = scores[-1].exp().multinomial(1, generator=torch.manual_seed(settings["seed"]))
        steps = [
            {token: SimpleNamespace(logprob=score) for token, score in enumerate(row)}
            for row in scores.tolist()
        ]
        return SimpleNamespace(
            request_id=number,
            finished=True,
            prompt_token_ids=prompt,
            prompt_logprobs=[None, *steps[:-1]],
            outputs=[SimpleNamespace(token_ids=drawn.tolist(), logprobs=steps[-1:])],
        )


@pytest.fixture
def start(tmp_path, monkeypatch):
    platform = SimpleNamespace(
        device_type="cpu", is_cpu=lambda: False, is_sleep_mode_available=lambda: True
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=LLM, SamplingParams=dict))
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    monkeypatch.setattr(versions, "installed", lambda: "0.32.0")
    monkeypatch.setattr(sizing.Room, "on", lambda device: ROOM)
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    tiny_policy().save(tmp_path)
    started = []

    def start(**options):
        sampler = wb.vLLMWrapper.from_pretrained(tmp_path, max_new_tokens=1, engine_options=options)
        started.append(sampler)
        return sampler, sampler._engine._llm

    yield start
    for sampler in started:
        sampler.close()


def other_policy():
    return wb.TransformersWrapper(tiny_model(seed=3), tiny_tokenizer(), max_new_tokens=1)


def test_the_engine_is_asleep_whenever_the_trainer_plans_or_trains(start):
    (sampler, llm), policy, seen = start(), other_policy(), []
    assert llm.calls == ["sleep"]
    env = make_env().append_transform(wb.Reward(correct, weight=0))
    trainer = make_trainer(policy=policy, env=env, sampler=sampler, eval_prompts=HELD_OUT)
    policy.model.model.norm.register_forward_hook(lambda *_: seen.append(len(llm.asleep)))
    run = trainer.train(2, progress=False)
    assert set(seen) == {2} and sampler.version == 2
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-3


def test_a_sync_wakes_the_weights_and_loads_them_before_the_cache(start):
    sampler, llm = start()
    assert sampler.sync(other_policy()) < 1e-3
    assert llm.calls == ["sleep", "weights", "reload", "kv_cache", "run", "sleep"]


def test_a_session_wakes_it_once(start):
    sampler, llm = start()
    with sampler.session():
        sampler.sample(PROMPT, [1])
        sampler.sample(PROMPT, [1])
    assert llm.calls == ["sleep", "weights", "kv_cache", "run", "run", "sleep"]


def test_it_stays_awake_for_a_trainer_in_another_process(start):
    sampler, llm = start()
    sync.send_weights(other_policy(), sampler)
    sampler.sample(PROMPT, [1])
    assert not llm.asleep and llm.calls.count("sleep") == 1


def test_no_room_to_wake_is_explained_and_can_be_tried_again(start):
    sampler, llm = start()
    llm.has_room = False
    with pytest.raises(MemoryError, match="lower kv_cache_memory_bytes"):
        sampler.sample(PROMPT, [1])
    assert len(llm.asleep) == 2
    llm.has_room = True
    assert len(sampler.sample(PROMPT, [1])[0].tokens) == 1


def test_the_users_options_win(start):
    sampler, llm = start(enable_sleep_mode=False, gpu_memory_utilization=0.5)
    sampler.sync(other_policy())
    assert llm.calls == ["reload", "run"]
    assert llm.options["gpu_memory_utilization"] == 0.5
    assert "kv_cache_memory_bytes" not in llm.options
