"""Running a transformers model as it is now, by the fastest route that is exact for it."""

import copy
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor

from workbench._base.arguments import as_count
from workbench._base.devices import is_asynchronous, send
from workbench.chat.interfaces import Sample, Sampling, Trainable
from workbench.chat.predictions import Measure
from workbench.distributed import ranks
from workbench.distributed.shards import Shards, check_same
from workbench.wrappers import adapters, kernels, live, probe, threads
from workbench.wrappers.base import Wrapper
from workbench.wrappers.padded import PaddedModel, padded_batches
from workbench.wrappers.planned import Planned
from workbench.wrappers.replies import Replies
from workbench.wrappers.tree import shortcuts
from workbench.wrappers.tree.decoding import TreeDecoder
from workbench.wrappers.tree.model import OPENING, TreeModel, depth_first, micro_batches
from workbench.wrappers.view import checkpoint_layers

logger = logging.getLogger("workbench")

MAX_TOKENS = 10**9


class Runner(Wrapper, Planned):
    """The half of ``TransformersWrapper`` that samples and scores. It has the same arguments."""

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
        usual = 8192 if is_asynchronous(next(model.parameters()).device) else 1024
        budget = usual if token_budget is None else token_budget
        self.token_budget = as_count(budget, "token_budget", most=MAX_TOKENS)
        self.cache_tokens = as_count(cache_tokens, "cache_tokens", most=sys.maxsize)
        threads.keep_to_quota()
        self.model = model
        self.autocast = autocast
        self.gradient_checkpointing = gradient_checkpointing
        self.tokens_computed = 0
        self._shards: Shards | None = None  # Set by `shard`.
        self._awaited: dict[str, Tensor] | None = None  # The weights that a push has yet to bring.
        self._tape: shortcuts.Tape | None = None
        self._quick: dict[int, shortcuts.Pass | None] = {}  # By thread, while it accumulates.
        self._sessions: dict[int, tuple[TreeDecoder, object] | None] = {}  # By thread.
        self._audit: tuple[int, list[float]] | None = None  # Set by `auditing`.
        self._has_warned = False
        self._shared_base: adapters.SharedBase | None = None  # Set by `reference`.
        self._asked_path, self._setup, self._follows = path, live.setup(model), True
        self.route = probe.choose_route(model, path)
        self._routes = {self._setup: self.route}
        self._planned_budget = usual if token_budget is None else None
        if token_budget is None:
            self.plan_memory()

    @property
    def path(self) -> str:
        """``"tree"`` or ``"padded"``."""
        self._follow_model()
        return self.route.path

    @property
    def device(self) -> torch.device:
        return self._embeddings().device

    def parameters(self) -> list[torch.nn.Parameter]:
        """The weights to train."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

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
        frees. Both are released when the last open block ends.
        """
        if self._tape is None and (self.gradient_checkpointing or not self._takes_shortcuts()):
            yield
            return
        tape = self._tape = self._tape or shortcuts.Tape(min(2 * self.token_budget, 2**16))
        tape.holders += 1
        try:
            yield
        finally:
            tape.holders -= 1
            if not tape.holders:
                self._tape = None
                tape.release()

    @contextmanager
    def auditing(self, tokens: int = 3) -> Iterator[list[float]]:
        """A block whose first scoring pass is compared with the model, called plainly.

        The list that it yields gets the largest gap in any token's log-prob, at the first
        ``tokens`` places of one row, and a large one is warned of. A sharded policy leaves it
        empty.
        """
        outer, self._audit = self._audit, (min(as_count(tokens, "tokens"), OPENING), [])
        try:
            yield self._audit[1]
        finally:
            self._audit = outer

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A block in which scores serve only for ``backward()``, and the weights stand still.

        On a CPU that allows shortcuts. One sampled row takes none in its forward pass,
        so a comparison with the sampling log-probs still means something.
        """
        self._follow_model()
        tape = self._own_tape()
        fresh = tape and tape.stamp and tape.stamp == live.stamp(self.model, self._setup)
        quick = shortcuts.Pass(tape if fresh else None) if self._takes_shortcuts() else None
        self._quick[threading.get_ident()] = quick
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

    def measure(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], function: Measure
    ) -> list[Tensor]:
        """A function of each masked token's whole distribution, and 0 elsewhere.

        It is called once for each pass through the model, with that pass's rows.
        """
        rows = self._score(*self._scoring_arguments(tokens, masks, None), False, function)
        return [row[:, 0] for row in rows]

    def micro_batches(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """Row numbers in batches that keep to the token budget on each rank."""
        parts, size = self._passes(tokens), ranks.count() if self._shards else 1
        return [
            [row for part in parts[start : start + size] for row in part]
            for start in range(0, len(parts), size)
        ]

    def _drop_caches(self) -> None:
        if (thread := threading.get_ident()) in self._sessions:
            self._sessions[thread] = None

    def _may_retry(self) -> bool:
        # The other ranks would go on waiting for the pass that this one gave up.
        return not self._shards and self._follows

    def _embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    def _follow_model(self) -> None:
        """Choose the route again if the model has been changed in more than its weights."""
        if self._shared_base is not None:
            self._shared_base.check()
        if not self._follows or (setup := live.setup(self.model)) == self._setup:
            return
        if self._shards:
            logger.warning(
                "The model was changed after it was sharded, and sampling will not follow the "
                "change. Make it before wb.shard is called or the trainer is made."
            )
        elif setup in self._routes:
            self.route = self._routes[setup]
        else:
            self.route = self._routes[setup] = probe.choose_route(self.model, self._asked_path)
        self._setup = setup

    def _shard(self, device: str) -> None:
        self._follow_model()
        self._shards = Shards(cast(Trainable, self), device)
        self._setup = live.setup(self.model)

    @torch.inference_mode(False)  # A cache that was made in that mode could not grow outside it.
    @torch.no_grad()
    def _sample_checked(
        self, prompts: list[Tensor], limits: list[int], sampling: Sampling
    ) -> list[Sample]:
        self._follow_model()
        if self._shards:
            return self._sample_on_ranks(prompts, limits, sampling)
        replies = Replies(limits, self.format.stop_ids, sampling)
        self.within_memory(partial(self._decode, prompts, replies, sampling), sampling=True)
        return replies.samples()

    def _decode(self, prompts: list[Tensor], replies: Replies, sampling: Sampling) -> None:
        replies.start_again()
        with self._precision():
            if self.route.path == "tree":
                self.tokens_computed += self._decoder(sampling).decode(prompts, replies)
            else:
                padded = PaddedModel(self.model, self.route.viewed)
                decode = padded.decode if self.route.cached else padded.decode_uncached
                budget = self.cache_tokens if self.route.cached else self.token_budget
                lengths = [len(prompt) for prompt in prompts]
                for rows in padded_batches(lengths, budget, replies.limits, self.context_length):
                    rows = [row for row in rows if replies.remaining(row)]
                    self.tokens_computed += decode(prompts, replies, rows) if rows else 0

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
        self,
        tokens: list[Tensor],
        masks: list[Tensor],
        temperature: float,
        entropy: bool,
        function: Measure | None,
    ) -> list[Tensor]:
        assert self._shards
        check_same([*tokens, *masks])
        local = self._twin(self.model)
        local.token_budget = sys.maxsize  # A part is one pass, as it is on every other rank.
        local._follows = False  # A trial on one rank would leave the others waiting.
        used = [row for row, mask in enumerate(masks) if mask.any()]
        scores = self._shards.score(
            partial(local._score, temperature=temperature, entropy=entropy, function=function),
            list(zip(tokens, masks, strict=True)),
            [[used[i] for i in part] for part in self._passes([tokens[row] for row in used])],
            torch.zeros(sum(map(len, tokens)), 1 + entropy, device=self.device),
        )
        self.tokens_computed = local.tokens_computed
        return scores

    def _score(
        self,
        tokens: Sequence[Tensor],
        masks: Sequence[Tensor],
        temperature: float,
        entropy: bool,
        function: Measure | None = None,
    ) -> list[Tensor]:
        work = partial(self._score_once, tokens, masks, temperature, entropy, function)
        # With gradients, only the caller can try again, from before its backward pass.
        return work() if torch.is_grad_enabled() else self.within_memory(work)

    def _score_once(
        self,
        tokens: Sequence[Tensor],
        masks: Sequence[Tensor],
        temperature: float,
        entropy: bool,
        function: Measure | None,
    ) -> list[Tensor]:
        training = threading.get_ident() in self._quick and torch.is_grad_enabled()
        if not training:  # `accumulating` has just looked.
            self._follow_model()
        if self._shards:
            return self._score_on_ranks(list(tokens), list(masks), temperature, entropy, function)
        quick = self._quick[threading.get_ident()] if training else None
        options = {} if quick is None else {"quick": quick}
        out = [torch.zeros(len(row), 1 + entropy, device=self.device) for row in tokens]
        places = {row: mask.nonzero()[:, 0] for row, mask in enumerate(masks) if mask.any()}
        # What follows a row's last masked token cannot matter.
        ends = [(row, int(place[-1]) + 1) for row, place in places.items()]
        for batch in self.micro_batches([tokens[row][:end] for row, end in ends]):
            cut = [ends[i] for i in batch]
            model: TreeModel | PaddedModel
            if self.route.path == "tree":
                model = TreeModel(self.model, linear_head=self.route.linear_head)
            else:
                model = PaddedModel(self.model, self.route.viewed)
            if self.gradient_checkpointing and torch.is_grad_enabled() and self.route.viewed:
                checkpoint_layers(model.model)
            ids, marks = ([each[row][:end] for row, end in cut] for each in (tokens, masks))
            with self._precision():
                if function is None:
                    scores, computed = model.score(ids, marks, temperature, entropy, **options)
                else:
                    predictions, computed = model.predict(ids, marks, **options)
                    scores = function(ids, marks, predictions)[:, None]
                if self._audit is not None and not self._audit[1]:
                    self._audit[1].append(self._gap(model, ids[0][:-1][: self._audit[0]]))
            if training and not scores.requires_grad:
                raise ValueError(
                    "No trained weight affects the model's output. If its adapters are merged or "
                    "disabled, call unmerge_adapter() or enable them again."
                )
            self.tokens_computed += computed
            parts = scores.split([len(places[row]) for row, _ in cut])
            for (row, _), part in zip(cut, parts, strict=True):
                out[row] = out[row].to(part).index_copy(0, send(places[row], part.device), part)
        return out

    def _gap(self, fast: TreeModel | PaddedModel, opening: Tensor) -> float:
        with ExitStack() as quickly:
            if len(opening) <= 8 and self.device.type == "cpu" and kernels.HAS_VECTORS:
                quickly.enter_context(kernels.NativeMatmuls())
                quickly.enter_context(threads.one_torch_thread())
            gap = live.gap(self.model, fast.opening_logits, opening)
        if gap > (1.0 if live.is_rounded(self.model) else 1e-2) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The log-probs that are trained are up to {gap:.2g} away from those of the "
                "model's own forward, which does something that the fast path leaves out. Wrap "
                "the model again with path='padded', and run wb.check on it."
            )
        return gap

    def _passes(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        if self.route.path == "tree":
            return micro_batches(tokens, self.token_budget)
        return padded_batches([len(row) for row in tokens], self.token_budget)

    def _twin(self, model: torch.nn.Module) -> Self:
        """An unsharded policy with these settings and another model."""
        twin = copy.copy(self)
        twin.model, twin.generator, twin._shards, twin._awaited = model, None, None, None
        twin._tape, twin._quick, twin._sessions, twin._audit = None, {}, {}, None
        twin._setup, twin._routes = live.setup(model), {}
        return twin

    def _decoder(self, sampling: Sampling) -> TreeDecoder:
        thread = threading.get_ident()
        kept = self._sessions.get(thread)
        stamp = live.stamp(self.model, self._setup) if thread in self._sessions else None
        if kept is not None and kept[1] == stamp:
            return kept[0]
        tape = self._own_tape() if stamp is not None and sampling.temperature else None
        decoder = TreeDecoder(
            self.model,
            linear_head=self.route.linear_head,
            token_budget=self.token_budget,
            cache_tokens=self.cache_tokens,
            tape=tape,
        )
        if tape is not None:
            tape.stamp = stamp
        if stamp is not None:
            self._sessions[thread] = decoder, stamp
        return decoder

    def _takes_shortcuts(self) -> bool:
        plain = self.autocast is None and not torch.is_autocast_enabled("cpu")
        whole = all(type(weight) is torch.nn.Parameter for weight in self.model.parameters())
        return plain and whole and self.route.path == "tree" and self.device.type == "cpu"

    def _own_tape(self) -> shortcuts.Tape | None:
        own = self._tape is not None and self._tape.thread == threading.get_ident()
        return self._tape if own and self._takes_shortcuts() else None

    def _precision(self) -> AbstractContextManager[None]:
        return live.precision(self.device.type, self.autocast)
