"""A vLLM engine in this process, and what it has in common with one at a URL."""

import atexit
import gc
import logging
import os
import socket
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from workbench._base import devices, random_state
from workbench._base.interrupts import uninterrupted
from workbench.distributed import ranks
from workbench.wrappers import loading
from workbench.wrappers.vllm import sizing, versions

logger = logging.getLogger("workbench")

Request = tuple[list[int], dict[str, Any]]  # A prompt, and fields of vLLM's SamplingParams.
_PARTS = ("weights", "kv_cache")  # What vLLM wakes separately.


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[dict[int, float]]  # For each token: its own, and those of `logprob_token_ids`.
    prompt_log_probs: list[float]  # If asked for: from the second token on, at temperature 1.


class Engine(Protocol):
    url: str | None
    dtype: torch.dtype | None
    context_length: int
    has_neighbor: bool  # Whether a trainer takes turns with it on its device.

    def in_use(self) -> AbstractContextManager[None]:
        """A block in which the engine does not go to sleep."""

    def complete(self, requests: Sequence[Request]) -> list[Completion]: ...

    def reload(self, folder: str) -> None:
        """Load all weights from a folder of safetensors files."""

    def reset_cache(self) -> bool: ...

    def close(self) -> None: ...


class LocalEngine:
    """``vllm.LLM``, with defaults that leave room for a trainer. ``options`` override them.

    Where vLLM can sleep, the engine holds its device's memory only while it is in use. Its weights
    wait on the host meanwhile, since a request may come before the next sync.
    """

    url: str | None = None
    dtype: torch.dtype | None
    has_neighbor = True
    _running: ClassVar[dict[Any, Any]] = {}  # vLLM's state is global, so there is one at most.

    def __init__(self, name: str, skeleton: Any, /, **options: Any) -> None:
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
            defaults["language_model_only"] = True  # Prompts are token ids, so no image encoder.
            self._device = torch.device(current_platform.device_type)
            if self._on_cpu:
                # Samples share only whole blocks of their prompt, and 32 is the smallest.
                defaults |= {"dtype": "float32", "block_size": 32, "enforce_eager": True}
            else:
                defaults["dtype"] = loading.pick_autocast(self._device) or torch.float32
                defaults["enable_sleep_mode"] = current_platform.is_sleep_mode_available()
                torch.get_device_module(self._device).empty_cache()
            room = sizing.Room.on(self._device)
            defaults |= sizing.memory_options(skeleton, room, defaults | options)
            if (defaults | options).get("enforce_eager"):
                defaults["compilation_config"] = {"mode": 0}
            self._running[self] = LLM(name, **defaults | options)
        config = self._llm.llm_engine.model_config
        self.dtype, self.context_length = config.dtype, config.max_model_len
        self._lock = threading.Lock()  # Transforms may call from several threads.
        self._can_sleep = (defaults | options).get("enable_sleep_mode", False)
        self._asleep: set[str] = set()
        self._users = 0
        if self._can_sleep:
            atexit.register(self.close)  # Before vLLM's own handler frees what is asleep.
        self._sleep_if_idle()  # So a trainer's plan sees the memory that its passes will have.

    @property
    def _llm(self) -> Any:
        if self not in self._running:
            raise RuntimeError("This vLLM engine has been closed, or replaced by a newer one.")
        return self._running[self]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock, uninterrupted(second_forces=False):
                self._users -= 1
                self._sleep_if_idle()

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        settings = [SamplingParams(**fields, detokenize=False) for _, fields in requests]
        # vLLM's sampler would spend longer compiling one small function than a CPU gains from it.
        eager = partial(torch.compiler.set_stance, "force_eager") if self._on_cpu else nullcontext
        outputs = []
        # An engine that is cut off in mid-step stays broken, so Ctrl-C waits for the step to end.
        with self._lock, uninterrupted(second_forces=False) as waiting, eager():
            self._wake(*_PARTS)  # Until all is awake, vLLM queues requests and never runs them.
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
            self._wake("weights")  # Loading has the cache's room for its copies.
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def reset_cache(self) -> bool:
        with self._lock:
            return self._llm.reset_prefix_cache()

    def close(self) -> None:
        if self in self._running:
            with suppress(MemoryError):
                self._wake(*_PARTS)  # Or vLLM would release the sleeping memory a second time.
            self._running.pop(self).llm_engine.engine_core.shutdown()
            gc.collect()  # The next engine refuses to start while a tensor of this one is left.

    def _sleep_if_idle(self) -> None:
        is_idle = self in self._running and not self._users and "weights" not in self._asleep
        if self._can_sleep and self.has_neighbor and is_idle:
            self._llm.sleep(level=1)
            self._asleep = set(_PARTS)

    def _wake(self, *parts: str) -> None:
        for part in filter(self._asleep.__contains__, parts):
            # vLLM maps its memory itself, so it cannot use what torch has cached for the trainer.
            torch.get_device_module(self._device).empty_cache()
            try:
                self._llm.wake_up(tags=[part])
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                raise MemoryError(
                    f"vLLM cannot wake, as {self._device} has no room left for its {part}. Set a "
                    "lower kv_cache_memory_bytes in engine_options, train with LoRA, or run `vllm "
                    "serve` on another GPU and pass its url."
                ) from error
            self._asleep.remove(part)


def _completion(output: Any) -> Completion:
    (reply,) = output.outputs
    scored = zip(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:], strict=False)
    return Completion(
        list(reply.token_ids),
        [{token: entry.logprob for token, entry in step.items()} for step in reply.logprobs],
        [entries[token].logprob for token, entries in scored],
    )
