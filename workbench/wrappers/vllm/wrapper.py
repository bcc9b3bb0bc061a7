"""A vLLM engine as a policy."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from workbench.chat import interfaces
from workbench.chat.interfaces import Bucket, Probe, Sample, Sampling, Trainable
from workbench.distributed import sync
from workbench.wrappers.base import Wrapper, refuse_truncation
from workbench.wrappers.vllm.engine import Engine, LocalEngine, Request
from workbench.wrappers.vllm.server import ServerEngine
from workbench.wrappers.vllm.staging import Staging, load_skeleton


class vLLMWrapper(Wrapper):
    """Samples and scores with vLLM, in this process or at a URL. Make one with ``from_pretrained``.

    It reads and writes what ``TransformersWrapper`` does, less the entropy, and has no gradients.
    Give it to a trainer as its ``sampler``, or call ``sync`` after each update.

    Args:
        engine: Runs the model.
        skeleton: The same model in transformers, on the meta device.
        tokenizer: Its tokenizer, or a ``ChatFormat``.
        seed: Seeds a generator of the policy's own. Without one, torch's global one is used.
        sync_folder: Where weights are written on their way to the engine, which must be able to
            read it. By default, the temporary folder.
        bucket_bytes: How much of the weights a sync holds in memory at a time.
        tolerance: The largest difference in log-prob that a sync accepts. By default 0.001, or
            0.5 if either side computes in 16 bits.
        **options: ``temperature``, ``max_new_tokens``, ``input_mode`` and ``generate``, as for
            ``ChatPolicy``; ``inline_tools`` and ``template_args``, as for ``ChatFormat``.
    """

    def __init__(
        self,
        engine: Engine,
        skeleton: Any,
        tokenizer: Any,
        *,
        seed: int | None = None,
        sync_folder: str | os.PathLike[str] | None = None,
        bucket_bytes: int = sync.BUCKET_BYTES,
        tolerance: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(skeleton, tokenizer, seed, **options)
        if sync_folder is not None and not os.path.isdir(sync_folder):
            raise FileNotFoundError(f"There is no folder {sync_folder} for the sync. Make it.")
        self.context_length = min(engine.context_length, self.context_length or sys.maxsize)
        self.dtype, self.url = engine.dtype, engine.url
        self.sync_folder, self.bucket_bytes, self.tolerance = sync_folder, bucket_bytes, tolerance
        self._engine = engine
        self._skeleton = skeleton
        self._staging: Staging | None = None
        self._probe: Probe | None = None  # Of the last sync.
        self._torn = False  # Whether the engine's weights are in doubt.

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        url: str | None = None,
        tokenizer: Any = None,
        engine_options: dict[str, Any] | None = None,
        timeout: float = 600.0,
        retries: int = 3,
        **options: Any,
    ) -> Self:
        """Start an engine in this process, or connect to a server.

        Args:
            name: A hub id or a folder. With ``url``, only its settings and tokenizer are read.
            url: The address of a ``vllm serve`` of that model.
            tokenizer: A tokenizer or a ``ChatFormat``, in place of the model's own.
            engine_options: For ``vllm.LLM``, such as ``tensor_parallel_size``.
            timeout: Seconds to wait for each answer of a server.
            retries: Further tries after a server could not be reached.
            **options: For the constructor.
        """
        refuse_truncation(options)
        name, engine_options = os.path.expanduser(name), engine_options or {}
        if url is not None and engine_options:
            raise ValueError("A server has its own settings. Give engine_options to `vllm serve`.")
        skeleton, tokenizer = load_skeleton(name, tokenizer, engine_options)
        engine: Engine
        if url is None:
            engine = LocalEngine(name, skeleton, **engine_options)
        else:
            engine = ServerEngine(url, timeout=timeout, retries=retries)
        try:
            return cls(engine, skeleton, tokenizer, **options)
        except BaseException:
            engine.close()
            raise

    def session(self) -> AbstractContextManager[None]:
        """Keep an engine in this process awake from one call to the next, as a rollout does."""
        return self._engine.in_use()

    def _sample_checked(
        self, prompts: list[Tensor], limits: list[int], sampling: Sampling
    ) -> list[Sample]:
        stops = self.format.stop_ids
        # Only the format's stop ids end a reply, not those that the engine finds for itself.
        fields = {"ignore_eos": True, "stop_token_ids": sorted(stops), "logprobs": 0}
        seeds = [0] * len(prompts)
        if temperature := _allowed(sampling.temperature):
            seeds = torch.randint(2**62, (len(prompts),), generator=sampling.generator).tolist()
        requests = [
            (prompt.tolist(), fields | {"temperature": temperature, "max_tokens": n, "seed": seed})
            for prompt, n, seed in zip(prompts, limits, seeds, strict=True)
            if n
        ]
        replies, samples = iter(self._complete(requests)), []
        for limit in limits:
            tokens, steps, _ = next(replies) if limit else ([], [], [])
            scores = torch.tensor([step[token] for token, step in zip(tokens, steps, strict=True)])
            stopped = bool(tokens) and tokens[-1] in stops
            if not scores.isfinite().all() or not (stopped or len(tokens) == limit):
                raise RuntimeError(
                    f"vLLM gave a broken reply: {len(tokens)} of {limit} tokens, with log-probs "
                    f"{scores[-3:].tolist()} last. Check the engine's log, and any limit on tokens "
                    "in its generation config."
                )
            reason = "stop" if stopped else "length"
            samples.append(Sample(torch.tensor(tokens, dtype=torch.int64), scores, reason))
        return samples

    def log_probs(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], *, temperature: float | None = None
    ) -> list[Tensor]:
        """Each masked token's log-prob given the tokens before it, and 0 elsewhere.

        vLLM scores a prompt at temperature 1 only. At any other, each token is a request.
        """
        tokens, masks, temperature = self._scoring_arguments(tokens, masks, temperature)
        return _score(self._complete, tokens, masks, _allowed(temperature))

    def sync(self, source: Trainable) -> float:
        """Take on a policy's weights, LoRA merged, and its version. Returns the log-prob gap."""
        with self.session():
            try:
                return sync.send_weights(source, self, self.bucket_bytes)
            finally:
                self._engine.has_neighbor = True
                self._discard()

    def load_weights(self, bucket: Bucket) -> None:
        """Half of ``sync``, for a trainer in another process: set aside a list of named tensors."""
        if self._staging is not None and any(name in self._staging.names for name, _ in bucket):
            self._discard()  # The last push broke off, and this is a new one.
        self._staging = self._staging or Staging(self._skeleton, self.sync_folder)
        self._staging.add(bucket, self.dtype)

    def finish_sync(self, expected: Probe, version: int) -> float:
        """The other half: load the weights, empty the prefix cache, and check the result.

        Returns the largest difference from the trainer's log-probs. If that is too large, or any
        step fails, it raises, and nothing is sampled until a sync succeeds.
        """
        # A trainer in another process does not take turns, so the engine keeps its memory.
        self._engine.has_neighbor = False
        try:
            folder = (self._staging or Staging(self._skeleton, self.sync_folder)).whole()
            self._torn = True
            self._engine.reload(folder)
        finally:
            self._discard()
        if not self._engine.reset_cache():
            raise RuntimeError(
                "vLLM could not empty its prefix cache, which holds the old weights' work. Stop "
                "whatever else uses the engine, and sync again."
            )
        gap = self._check(
            expected,
            "After the sync, the engine does not score as the trainer does",
            "Check that the weights are finite, and that both run the same model, unquantised.",
        )
        self.version, self._probe, self._torn = version, expected, False
        return gap

    def close(self) -> None:
        """Free an engine in this process. A server goes on. Closing twice is harmless."""
        self._discard()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"vLLMWrapper({type(self._skeleton).__name__}, url={self.url!r}, "
            f"temperature={self.temperature}, max_new_tokens={self.max_new_tokens})"
        )

    def _embeddings(self) -> Tensor:
        return self._skeleton.get_input_embeddings().weight

    def _complete(self, requests: Sequence[Request]) -> list[Any]:
        if self._torn:
            raise RuntimeError("The last sync failed, so the weights are in doubt. Sync again.")
        with self.session():
            completions = self._engine.complete(requests)
        if self.url is not None and self._probe is not None:
            self._check(
                self._probe,
                f"The server at {self.url} no longer has the weights of version {self.version}",
                "It was restarted, or another trainer uses it. Sync again, or resume the run.",
            )
        return completions

    def _check(self, expected: Probe, problem: str, fix: str) -> float:
        mask = torch.arange(len(expected.tokens)) > 0
        (scores,) = _score(self._engine.complete, [expected.tokens], [mask], 1.0)
        gap = float((scores - expected.log_probs).abs().max())
        exact = expected.exact and self.dtype == torch.float32
        tolerance = self.tolerance or (1e-3 if exact else 0.5)
        if not gap <= tolerance:
            raise RuntimeError(f"{problem}: log-probs differ by {gap:.2g}, over {tolerance}. {fix}")
        return gap

    def _discard(self) -> None:
        if self._staging is not None:
            self._staging.discard()
        self._staging = None


def _score(
    complete: Any, tokens: Sequence[Tensor], masks: Sequence[Tensor], temperature: float
) -> list[Tensor]:
    """Ask for a token as one that might come next, and at temperature 1 for those before it too."""
    fields = {"temperature": temperature, "max_tokens": 1, "logprobs": 1, "seed": 0}
    if temperature == 1:
        fields["prompt_logprobs"] = 0
    places, requests = [], []
    for row, (ids, mask) in enumerate(zip(tokens, masks, strict=True)):
        wanted = mask.nonzero()[:, 0].tolist()
        for at in wanted[-1:] if temperature == 1 else wanted:
            places.append((row, at))
            requests.append((ids[:at].tolist(), fields | {"logprob_token_ids": [int(ids[at])]}))
    scores = [torch.zeros(len(ids)) for ids in tokens]
    for (row, at), (_, steps, earlier) in zip(places, complete(requests), strict=True):
        scores[row][at] = steps[0][int(tokens[row][at])]
        if temperature == 1:
            scores[row][1:at] = torch.tensor(earlier)
    return [row.where(mask, 0.0) for row, mask in zip(scores, masks, strict=True)]


def _allowed(temperature: float) -> float:
    if temperature and not 0.01 <= temperature <= 2:  # vLLM would raise a lower one, silently.
        raise ValueError(f"vLLM takes a temperature of 0, or from 0.01 to 2, not {temperature}.")
    return temperature


if TYPE_CHECKING:
    _fits: tuple[
        type[interfaces.Generator], type[interfaces.Scorer], type[interfaces.WeightReceiver]
    ]
    _fits = vLLMWrapper, vLLMWrapper, vLLMWrapper
