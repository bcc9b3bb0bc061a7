"""A transformers model as a policy."""

import copy
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor

from workbench.chat import interfaces
from workbench.chat.interfaces import Bucket, Probe, Sample, Sampling, Trainable
from workbench.distributed import ranks, sync
from workbench.distributed.shards import Shards, check_same
from workbench.wrappers import loading, probe, threads
from workbench.wrappers.base import Wrapper
from workbench.wrappers.padded import PaddedModel, padded_batches
from workbench.wrappers.replies import Replies
from workbench.wrappers.tree import shortcuts
from workbench.wrappers.tree.decoding import TreeDecoder
from workbench.wrappers.tree.model import TreeModel, depth_first, micro_batches
from workbench.wrappers.view import causal_lm, checkpoint_layers, fingerprint, frozen

logger = logging.getLogger("workbench")


class TransformersWrapper(Wrapper):
    """Samples from a causal language model and scores tokens, each distinct prefix once.

    The sampled distribution is ``softmax(logits / temperature)``, and so is the trained one.
    Dropout is off in both, whatever mode the model is in, and of the checkpoint's generation
    settings only the stop ids are read. The model is checked once, here; one that the prefix tree
    would get wrong runs on padded batches.

    Args:
        model: A transformers causal language model, with or without peft adapters.
        tokenizer: Its tokenizer, or a ``ChatFormat``.
        path: ``"tree"`` (raises if it would be wrong), ``"padded"``, or ``"auto"``.
        token_budget: Tokens in one pass through the model. It bounds the memory of training, and
            changes no result. By default 1024 on a CPU and 8192 on a GPU.
        cache_tokens: Tokens in the KV cache. It bounds the memory of sampling.
        autocast: A dtype for mixed precision, or ``None``.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
        seed: Seeds a generator of the policy's own. Without one, torch's global one is used.
        **options: ``temperature``, ``max_new_tokens``, ``input_mode`` and ``generate``, as for
            ``ChatPolicy``; ``inline_tools`` and ``template_args``, as for ``ChatFormat``.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        path: Literal["auto", "tree", "padded"] = "auto",
        token_budget: int | None = None,
        cache_tokens: int = 32768,
        autocast: torch.dtype | None = None,
        gradient_checkpointing: bool = False,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, tokenizer, seed, **options)
        if path not in ("auto", "tree", "padded"):
            raise ValueError(f"path must be 'auto', 'tree' or 'padded', not {path!r}.")
        if token_budget is None:
            token_budget = 1024 if next(model.parameters()).is_cpu else 8192
        if min(token_budget, cache_tokens) < 1:
            raise ValueError(
                f"token_budget and cache_tokens must be positive, not {token_budget} and "
                f"{cache_tokens}."
            )
        self.token_budget, self.cache_tokens = token_budget, cache_tokens
        threads.keep_to_quota()
        self.model = model
        self.autocast = autocast
        self.gradient_checkpointing = gradient_checkpointing
        self.tokens_computed = 0
        self._shards: Shards | None = None  # Set by `shard`.
        self._awaited: dict[str, Tensor] | None = None  # The weights that a push has yet to bring.
        self._tape: shortcuts.Tape | None = None
        self._quick: dict[int, shortcuts.Pass] = {}  # By thread.
        self._sessions: dict[int, tuple[TreeDecoder, Tensor] | None] = {}  # By thread.
        self.route = probe.choose_route(model, try_tree=path != "padded")
        if self.route.reason is not None:
            notice = f"{type(causal_lm(model)).__name__} cannot use the prefix tree"
            if path == "tree":
                raise ValueError(f"{notice}: {self.route.reason}. Use path='auto'.")
            logger.warning(f"{notice}: {self.route.reason}. Using the slower padded path.")

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        lora: Any = None,
        model_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face hub or a folder.

        Args:
            name: A hub id or a folder.
            device: By default CUDA, then MPS, then the CPU.
            dtype: By default the weights are float32, because 16 bits round small updates away,
                and a GPU computes in bfloat16. A dtype given here is used for both.
            lora: Train only adapters: a rank (for every linear layer) or a ``peft.LoraConfig``.
            model_options: For ``AutoModelForCausalLM.from_pretrained``, such as ``revision``.
            **options: For the constructor.
        """
        device = loading.pick_device() if device is None else loading.as_device(device)
        if dtype is None:
            options.setdefault("autocast", loading.pick_autocast(device))
        dtype = loading.as_dtype(dtype or torch.float32)
        model, tokenizer = loading.load(name, dtype, **model_options or {})
        if lora:
            model = loading.with_lora(model, lora, options.get("seed"))
        return cls(model.to(device), tokenizer, **options)

    @property
    def path(self) -> str:
        """``"tree"`` or ``"padded"``."""
        return self.route.path

    @property
    def device(self) -> torch.device:
        return self._embeddings().device

    def parameters(self) -> list[torch.nn.Parameter]:
        """The weights to train."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def reference(self) -> Self:
        """A frozen copy, for a KL term. With LoRA it shares the base model's memory."""
        if self._shards is None:
            return self._twin(frozen(self.model))
        twin = self._twin(self._shards.gather("cpu").requires_grad_(False))
        twin._shards = Shards(twin, self.device.type)
        return twin

    def sync(self, source: Trainable) -> None:
        """Take on the weights and the version of a policy with the same layers and adapters."""
        sync.copy_state(source.model.state_dict(keep_vars=True), self.model)
        self.version = source.version

    def load_weights(self, bucket: Bucket) -> None:
        """Copy some of a policy's weights, with its adapters merged, into the model."""
        if self._awaited is None or any(name not in self._awaited for name, _ in bucket):
            if self._shards or getattr(self.model, "peft_config", None):
                raise ValueError(
                    "A sampler that has adapters or is sharded cannot take merged weights. Leave "
                    "lora and wb.shard out where the sampler is made."
                )
            self._awaited = dict(sync.weights(self.model))  # A new push begins.
        sync.copy_weights(bucket, self._awaited)

    def finish_sync(self, expected: Probe, version: int) -> float:
        """Check the weights that were loaded. Returns the largest gap from ``expected``."""
        missing, self._awaited = self._awaited, None
        if missing:
            raise sync.other_model(f"has a weight that the policy lacks, {min(missing)}")
        own = sync.probe(self)
        gap = float((own.log_probs - expected.log_probs).abs().max())
        if not gap <= (1e-3 if own.exact and expected.exact else 0.5):
            raise sync.other_model(f"gives log-probs up to {gap:.2g} away with the same weights")
        self.version = version
        return gap

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model, or its adapters, and the tokenizer, as ``save_pretrained`` does."""
        if (shards := self._shards) is None:
            loading.save(self.model, self.tokenizer, folder)
        else:
            ranks.on_first_rank(lambda: loading.save(shards.gather("cpu"), self.tokenizer, folder))

    @contextmanager
    def session(self) -> Iterator[None]:
        """Keep the KV cache from one call of ``sample`` to the next, as a rollout does."""
        thread = threading.get_ident()
        outermost = thread not in self._sessions
        self._sessions.setdefault(thread, None)
        try:
            yield
        finally:
            if outermost:
                del self._sessions[thread]

    @contextmanager
    def reusing_activations(self) -> Iterator[None]:
        """A block in which rollouts on a CPU keep activations for the next training pass.

        They keep two token budgets' worth, and the process holds on to the memory that training
        frees. Both are released when the outermost block ends.
        """
        if self._tape or self.gradient_checkpointing or not self._takes_shortcuts():
            yield
            return
        tape = self._tape = shortcuts.Tape(2 * self.token_budget)
        try:
            yield
        finally:
            self._tape = None
            tape.release()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A block in which scores serve only for ``backward()``, and the weights stand still.

        On a CPU that allows shortcuts. One sampled row takes none in its forward pass,
        so a comparison with the sampling log-probs still means something.
        """
        if self._takes_shortcuts():
            tape = self._own_tape()
            sampled = None if tape is None else tape.weights
            fresh = sampled is not None and torch.equal(sampled, fingerprint(self.model))
            self._quick[threading.get_ident()] = shortcuts.Pass(tape if fresh else None)
        try:
            yield
        finally:
            self._quick.pop(threading.get_ident(), None)

    def log_probs(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], *, temperature: float | None = None
    ) -> list[Tensor]:
        """Each masked token's log-prob given the tokens before it, and 0 elsewhere."""
        rows = self._score(*self._scoring_arguments(tokens, masks, temperature), entropy=False)
        return [row[:, 0] for row in rows]

    def log_probs_and_entropy(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """``log_probs``, and the entropy of the distribution that each token was drawn from."""
        rows = self._score(*self._scoring_arguments(tokens, masks, None), entropy=True)
        return [row[:, 0] for row in rows], [row[:, 1] for row in rows]

    def micro_batches(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """Row numbers in batches that keep to the token budget on each rank."""
        parts, size = self._passes(tokens), ranks.count() if self._shards else 1
        return [
            [row for part in parts[start : start + size] for row in part]
            for start in range(0, len(parts), size)
        ]

    def __repr__(self) -> str:
        return (
            f"TransformersWrapper({type(causal_lm(self.model)).__name__}, path={self.path!r}, "
            f"device={str(self.device)!r}, temperature={self.temperature}, "
            f"max_new_tokens={self.max_new_tokens})"
        )

    def _embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @torch.no_grad()
    def _sample_checked(
        self, prompts: list[Tensor], limits: list[int], sampling: Sampling
    ) -> list[Sample]:
        if self._shards:
            return self._sample_on_ranks(prompts, limits, sampling)
        replies = Replies(limits, self.format.stop_ids, sampling)
        with self._precision():
            if self.path == "tree":
                self.tokens_computed += self._decoder(sampling).decode(prompts, replies)
            else:
                padded = PaddedModel(self.model)
                decode = padded.decode if self.route.cached else padded.decode_uncached
                budget = self.cache_tokens if self.route.cached else self.token_budget
                lengths = [len(prompt) for prompt in prompts]
                for rows in padded_batches(lengths, budget, limits, self.context_length):
                    rows = [row for row in rows if replies.remaining(row)]
                    self.tokens_computed += decode(prompts, replies, rows) if rows else 0
        return replies.samples()

    @ranks.collective
    def _sample_on_ranks(
        self, prompts: list[Tensor], limits: list[int], sampling: Sampling
    ) -> list[Sample]:
        assert self._shards
        check_same(prompts)
        local = self._twin(self._shards.gather(self.device, self.autocast))
        sample = partial(local._sample_checked, prompts, sampling=sampling)
        samples = self._shards.sample(sample, depth_first(prompts), limits)
        self.tokens_computed = local.tokens_computed
        return samples

    @ranks.collective
    def _score_on_ranks(
        self, tokens: list[Tensor], masks: list[Tensor], temperature: float, entropy: bool
    ) -> list[Tensor]:
        assert self._shards
        check_same([*tokens, *masks])
        local = self._twin(self.model)
        local.token_budget = sys.maxsize  # A part is one pass, as it is on every other rank.
        live = [row for row, mask in enumerate(masks) if mask.any()]
        scores = self._shards.score(
            partial(local._score, temperature=temperature, entropy=entropy),
            list(zip(tokens, masks, strict=True)),
            [[live[i] for i in part] for part in self._passes([tokens[row] for row in live])],
            torch.zeros(sum(map(len, tokens)), 1 + entropy, device=self.device),
        )
        self.tokens_computed = local.tokens_computed
        return scores

    def _score(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], temperature: float, entropy: bool
    ) -> list[Tensor]:
        if self._shards:
            return self._score_on_ranks(list(tokens), list(masks), temperature, entropy)
        quick = self._quick.get(threading.get_ident()) if torch.is_grad_enabled() else None
        options = {} if quick is None else {"quick": quick}
        out = [torch.zeros(len(row), 1 + entropy, device=self.device) for row in tokens]
        places = {row: mask.nonzero()[:, 0] for row, mask in enumerate(masks) if mask.any()}
        # What follows a row's last masked token cannot matter.
        ends = [(row, int(place[-1]) + 1) for row, place in places.items()]
        for batch in self.micro_batches([tokens[row][:end] for row, end in ends]):
            cut = [ends[i] for i in batch]
            model: TreeModel | PaddedModel
            if self.path == "tree":
                model = TreeModel(self.model, linear_head=self.route.linear_head)
            else:
                model = PaddedModel(self.model)
            if self.gradient_checkpointing and torch.is_grad_enabled():
                checkpoint_layers(model.model)
            with self._precision():
                scores, computed = model.score(
                    [tokens[row][:end] for row, end in cut],
                    [masks[row][:end] for row, end in cut],
                    temperature,
                    entropy,
                    **options,
                )
            self.tokens_computed += computed
            parts = scores.split([len(places[row]) for row, _ in cut])
            for (row, _), part in zip(cut, parts, strict=True):
                out[row] = out[row].to(part).index_copy(0, places[row].to(part.device), part)
        return out

    def _passes(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        if self.path == "tree":
            return micro_batches(tokens, self.token_budget)
        return padded_batches([len(row) for row in tokens], self.token_budget)

    def _twin(self, model: torch.nn.Module) -> Self:
        """An unsharded policy with these settings and another model."""
        twin = copy.copy(self)
        twin.model, twin.generator, twin._shards, twin._awaited = model, None, None, None
        twin._tape, twin._quick, twin._sessions = None, {}, {}
        return twin

    def _decoder(self, sampling: Sampling) -> TreeDecoder:
        thread = threading.get_ident()
        kept = self._sessions.get(thread)
        weights = fingerprint(self.model) if thread in self._sessions else None
        if kept is not None and weights is not None and torch.equal(kept[1], weights):
            return kept[0]
        tape = self._own_tape() if weights is not None and sampling.temperature else None
        decoder = TreeDecoder(
            self.model,
            linear_head=self.route.linear_head,
            token_budget=self.token_budget,
            cache_tokens=self.cache_tokens,
            tape=tape,
        )
        if tape is not None:
            tape.weights = weights
        if weights is not None:
            self._sessions[thread] = decoder, weights
        return decoder

    def _takes_shortcuts(self) -> bool:
        plain = self.autocast is None and not torch.is_autocast_enabled("cpu")
        whole = all(type(weight) is torch.nn.Parameter for weight in self.model.parameters())
        return plain and whole and self.path == "tree" and self.device.type == "cpu"

    def _own_tape(self) -> shortcuts.Tape | None:
        own = self._tape is not None and self._tape.thread == threading.get_ident()
        return self._tape if own and self._takes_shortcuts() else None

    def _precision(self) -> AbstractContextManager[Any]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast)


if TYPE_CHECKING:
    _fits: tuple[type[Trainable], type[interfaces.Generator], type[interfaces.WeightReceiver]]
    _fits = TransformersWrapper, TransformersWrapper, TransformersWrapper
