"""A vLLM engine in this process, and what it has in common with one at a URL."""

import logging
import os
import socket
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from workbench._base import random_state
from workbench._base.interrupts import uninterrupted
from workbench.distributed import ranks
from workbench.wrappers import loading
from workbench.wrappers.vllm import versions

logger = logging.getLogger("workbench")

Request = tuple[list[int], dict[str, Any]]  # A prompt, and fields of vLLM's SamplingParams.


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[dict[int, float]]  # For each token: its own, and those of `logprob_token_ids`.
    prompt_log_probs: list[float]  # If asked for: from the second token on, at temperature 1.


class Engine(Protocol):
    url: str | None
    dtype: torch.dtype | None
    context_length: int

    def complete(self, requests: Sequence[Request]) -> list[Completion]: ...

    def reload(self, folder: str) -> None:
        """Load all weights from a folder of safetensors files."""

    def reset_cache(self) -> bool: ...

    def close(self) -> None: ...


class LocalEngine:
    """``vllm.LLM``, with defaults that leave room for a trainer. ``options`` override them."""

    url: str | None = None
    dtype: torch.dtype | None
    _running: ClassVar[dict[Any, Any]] = {}  # vLLM's state is global, so there is one at most.

    def __init__(self, name: str, **options: Any) -> None:
        if ranks.count() > 1:
            raise ValueError("Under torchrun, start `vllm serve` and pass its url.")
        if options.setdefault("logprobs_mode", "processed_logprobs") != "processed_logprobs":
            raise ValueError("Training needs the log-probs that were sampled. Drop logprobs_mode.")
        versions.installed()
        for older in list(self._running):
            logger.warning("A process holds one vLLM engine, so the one before has been closed.")
            older.close()
        for key, value in {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
            # A child process would run a script that has no __main__ guard a second time.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }.items():
            os.environ.setdefault(key, value)
        with ExitStack() as after, warnings.catch_warnings(action="ignore", category=FutureWarning):
            # vLLM seeds the global generators when it starts.
            after.callback(random_state.restore_globals, random_state.global_states())
            from vllm import LLM
            from vllm.platforms import current_platform

            if not current_platform.device_type:
                raise RuntimeError(
                    "This build of vLLM finds no device. Without a GPU, build the CPU engine with "
                    "scripts/install-vllm-cpu, or sample with transformers."
                )
            self._on_cpu = current_platform.is_cpu()
            defaults: dict[str, Any] = {"max_model_len": -1, "use_tqdm_on_load": False}
            if self._on_cpu:
                # Samples share only whole blocks of their prompt, and 32 is the smallest.
                defaults |= {"dtype": "float32", "block_size": 32, "enforce_eager": True}
                defaults["kv_cache_memory_bytes"] = 1 << 30
            else:
                dtype = loading.pick_autocast(torch.device("cuda")) or torch.float32
                defaults |= {"dtype": dtype, "gpu_memory_utilization": 0.3}
            if (defaults | options).get("enforce_eager"):
                defaults["compilation_config"] = {"mode": 0}
            self._running[self] = LLM(name, **defaults | options)
        config = self._llm.llm_engine.model_config
        self.dtype, self.context_length = config.dtype, config.max_model_len
        self._lock = threading.Lock()  # Transforms may call from several threads.

    @property
    def _llm(self) -> Any:
        if self not in self._running:
            raise RuntimeError("This vLLM engine has been closed, or replaced by a newer one.")
        return self._running[self]

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        settings = [SamplingParams(**fields, detokenize=False) for _, fields in requests]
        # vLLM's sampler would spend longer compiling one small function than a CPU gains from it.
        eager = partial(torch.compiler.set_stance, "force_eager") if self._on_cpu else nullcontext
        outputs = []
        # An engine that is cut off in mid-step stays broken, so Ctrl-C waits for the step to end.
        with self._lock, uninterrupted(second_forces=False) as waiting, eager():
            engine = self._llm.llm_engine
            try:
                self._llm.enqueue(prompts, settings, use_tqdm=False)
                while engine.has_unfinished_requests():
                    outputs += [output for output in engine.step() if output.finished]
                    if waiting:
                        waiting.pop()()
            finally:
                if left := list(engine.output_processor.request_states):
                    engine.abort_request(left, internal=True)  # Or the next call would get them.
                    self._llm.reset_prefix_cache()  # A step that failed has not filled its blocks.
        return [_completion(out) for out in sorted(outputs, key=lambda out: int(out.request_id))]

    def reload(self, folder: str) -> None:
        with self._lock, uninterrupted(second_forces=False):
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def reset_cache(self) -> bool:
        with self._lock:
            return self._llm.reset_prefix_cache()

    def close(self) -> None:
        if self in self._running:
            self._running.pop(self).llm_engine.engine_core.shutdown()


def _completion(output: Any) -> Completion:
    (reply,) = output.outputs
    scored = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    return Completion(
        list(reply.token_ids),
        [{token: entry.logprob for token, entry in step.items()} for step in reply.logprobs],
        [entries[token].logprob for token, entries in scored],
    )
