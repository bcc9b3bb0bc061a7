"""A transformers model as a policy."""

import copy
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Self

import torch
from torch import Tensor

from workbench.chat.policy import ChatPolicy, Sample
from workbench.distributed import ranks
from workbench.wrappers import inputs, loading, probe, threads
from workbench.wrappers.padded import PaddedModel, padded_batches
from workbench.wrappers.replies import Replies
from workbench.wrappers.tree import shortcuts
from workbench.wrappers.tree.decoding import TreeDecoder
from workbench.wrappers.tree.model import TreeModel, micro_batches
from workbench.wrappers.view import causal_lm, checkpoint_layers, fingerprint, frozen

logger = logging.getLogger("workbench")


class TransformersWrapper(ChatPolicy):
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
        inputs.refuse_truncation(options)
        if path not in ("auto", "tree", "padded"):
            raise ValueError(f"path must be 'auto', 'tree' or 'padded', not {path!r}.")
        if token_budget is None:
            token_budget = 1024 if next(model.parameters()).is_cpu else 8192
        if min(token_budget, cache_tokens) < 1:
            raise ValueError(
                f"token_budget and cache_tokens must be positive, not {token_budget} and "
                f"{cache_tokens}."
            )
        tokenizer = inputs.chat_format(tokenizer, model, options)
        threads.keep_to_quota()
        super().__init__(tokenizer, context_length=probe.context_length(model), **options)
        self.model = model
        self.token_budget = token_budget
        self.cache_tokens = cache_tokens
        self.autocast = autocast
        self.gradient_checkpointing = gradient_checkpointing
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.tokens_computed = 0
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
    def tokenizer(self) -> Any:
        return self.format.tokenizer

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def parameters(self) -> list[torch.nn.Parameter]:
        """The weights to train."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def reference(self) -> Self:
        """A frozen copy, for a KL term. With LoRA it shares the base model's memory."""
        twin = copy.copy(self)
        twin.model, twin.generator, twin._sessions = frozen(self.model), None, {}
        twin._tape, twin._quick = None, {}
        return twin

    @torch.no_grad()
    def sync(self, source: "TransformersWrapper") -> None:
        """Take on the weights and the version of a policy with the same architecture."""
        own, theirs = self.model.state_dict(), source.model.state_dict(keep_vars=True)
        if {k: w.shape for k, w in own.items()} != {k: w.shape for k, w in theirs.items()}:
            raise ValueError("The two models differ in their layers. Load both in the same way.")
        for name, weight in theirs.items():
            own[name].copy_(ranks.whole(weight))
        self.version = source.version

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model, or its adapters, and the tokenizer, as ``save_pretrained`` does."""
        loading.save(self.model, self.tokenizer, folder)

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

    def _keep_activations(self) -> None:
        """Have rollouts keep what training can use again: two token budgets' worth."""
        if self._tape is None and self._takes_shortcuts() and not self.gradient_checkpointing:
            self._tape = shortcuts.Tape(2 * self.token_budget)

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

    @torch.no_grad()
    def sample(self, prompts: Sequence[Tensor], max_new_tokens: Sequence[int]) -> list[Sample]:
        """A reply to each prompt, up to and with its stop token. Temperature 0 is greedy."""
        prompts = self._checked(prompts, max_new_tokens)
        replies = Replies(max_new_tokens, self.format.stop_ids, self.temperature, self.generator)
        with self._precision():
            if self.path == "tree":
                self.tokens_computed += self._decoder().decode(prompts, replies)
            else:
                padded = PaddedModel(self.model)
                decode = padded.decode if self.route.cached else padded.decode_uncached
                budget = self.cache_tokens if self.route.cached else self.token_budget
                lengths = [len(prompt) for prompt in prompts]
                for rows in padded_batches(lengths, budget, max_new_tokens, self.context_length):
                    rows = [row for row in rows if replies.remaining(row)]
                    self.tokens_computed += decode(prompts, replies, rows) if rows else 0
        return replies.samples()

    def log_probs(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], *, temperature: float | None = None
    ) -> list[Tensor]:
        """Each masked token's log-prob given the tokens before it, and 0 elsewhere."""
        return [row[:, 0] for row in self._score(tokens, masks, temperature, entropy=False)]

    def log_probs_and_entropy(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """``log_probs``, and the entropy of the distribution that each token was drawn from."""
        rows = self._score(tokens, masks, None, entropy=True)
        return [row[:, 0] for row in rows], [row[:, 1] for row in rows]

    def micro_batches(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """Row numbers in batches that keep to the token budget."""
        if self.path == "tree":
            return micro_batches(tokens, self.token_budget)
        return padded_batches([len(row) for row in tokens], self.token_budget)

    def __repr__(self) -> str:
        return (
            f"TransformersWrapper({type(causal_lm(self.model)).__name__}, path={self.path!r}, "
            f"device={str(self.device)!r}, temperature={self.temperature}, "
            f"max_new_tokens={self.max_new_tokens})"
        )

    def _score(
        self,
        tokens: Sequence[Tensor],
        masks: Sequence[Tensor],
        temperature: float | None,
        entropy: bool,
    ) -> list[Tensor]:
        tokens = self._checked(tokens, [0] * len(tokens))
        masks = inputs.mask_rows(masks, tokens)
        temperature = (self.temperature if temperature is None else temperature) or 1.0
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

    def _decoder(self) -> TreeDecoder:
        thread = threading.get_ident()
        kept = self._sessions.get(thread)
        weights = fingerprint(self.model) if thread in self._sessions else None
        if kept is not None and weights is not None and torch.equal(kept[1], weights):
            return kept[0]
        tape = self._own_tape() if weights is not None and self.temperature else None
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
        tape = self._tape
        return (
            tape
            if tape and tape.thread == threading.get_ident() and self._takes_shortcuts()
            else None
        )

    def _precision(self) -> AbstractContextManager[Any]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast)

    def _checked(self, rows: Sequence[Tensor], growth: Sequence[int]) -> list[Tensor]:
        words = self.model.get_input_embeddings().weight.shape[0]
        return inputs.token_rows(rows, growth, words, self.context_length)
