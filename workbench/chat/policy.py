"""``ChatPolicy``: the half of the contract that every language model shares."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.chat.codec import Span
from workbench.chat.format import ChatFormat
from workbench.chat.history import History
from workbench.chat.interfaces import Generator, Sample, Sampling, Trainable
from workbench.chat.ragged import column, has, values
from workbench.chat.supervised import examples
from workbench.chat.transcript import ISSUED, Transcript, check_sums, issue, issued, write

InputMode = Literal["history", "text", "tokens"]
_MODES: tuple[InputMode, ...] = ("tokens", "history", "text")


class ChatPolicy(ABC):
    """A language model as a policy: it reads ``prompt``, and writes ``response`` and ``full``.

    A subclass gives ``sample`` and ``log_probs``, both on bare token ids. This class does the rest.

    Args:
        format: The model's tokenizer, template and stop ids.
        context_length: The most tokens that a sequence may have, or None for no limit.
        temperature: For sampling and for scoring alike. 0 samples greedily.
        max_new_tokens: The most tokens in one reply.
        input_mode: Which view to read: "history", "text" or "tokens". By default, the first of
            tokens, history and text that is there. Ids that an env has recorded are used as they
            are in every mode, and never encoded again.
        generate: If False, a call scores ``full`` instead of sampling.

    Attributes:
        version: Counts the updates to the weights. Every sample is stamped with it.
        generator: The policy's own random numbers, or ``None`` for torch's global ones.
    """

    generator: torch.Generator | None = None

    def __init__(
        self,
        format: ChatFormat,
        *,
        context_length: int | None,
        temperature: float = 1.0,
        max_new_tokens: int = 256,
        input_mode: InputMode | None = None,
        generate: bool = True,
    ) -> None:
        self.format = format
        self.context_length = context_length
        self.temperature = temperature
        self.max_new_tokens = as_count(max_new_tokens, "max_new_tokens")
        self.input_mode = input_mode
        self.generate = generate
        self.version = 0
        self._check_settings()

    @abstractmethod
    def sample(
        self,
        prompts: Sequence[Tensor],
        max_new_tokens: Sequence[int],
        sampling: Sampling | None = None,
    ) -> list[Sample]:
        """Sample one reply to each prompt, of at most that row's ``max_new_tokens``.

        Without ``sampling``, the policy's own ``temperature`` and ``generator`` are used.
        """

    @abstractmethod
    def log_probs(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], *, temperature: float | None = None
    ) -> list[Tensor]:
        """Each token's log-probability given those before it; 0 where its mask is False."""

    def session(self) -> AbstractContextManager[Any]:
        """A block in which the weights stand still, so that work can be kept between calls."""
        return nullcontext()

    def micro_batches(self, tokens: Sequence[Tensor]) -> list[list[int]]:
        """The rows' indices, in parts that ``log_probs`` can take at once."""
        return [list(range(len(tokens)))] if len(tokens) else []

    def __call__(self, td: TensorDictBase, *, generate: bool | None = None) -> TensorDictBase:
        """Answer the prompts in ``td``, or score its ``full``, in place. Returns ``td``."""
        if not isinstance(td, TensorDictBase):
            raise TypeError(
                f"A policy takes a TensorDict, not a {type(td).__name__}. For a few prompts, use "
                "ChatEnv(prompts, group_size=1).rollout(policy=policy)."
            )
        self._check_settings()
        if td.batch_size.numel():
            sampling = self.generate if generate is None else generate
            with torch.no_grad():
                (self._write_replies if sampling else self._write_scores)(td)
        return td

    def _write_replies(self, td: TensorDictBase) -> None:
        if has(td, ISSUED):
            prompts = issued(td)
        else:
            prompts = self._encode(td, self._mode(td, "prompt"), "prompt")
            issue(td, prompts)
        limits = [self.max_new_tokens] * len(prompts)
        if has(td, "tokens_left"):
            limits = td["tokens_left"].flatten().clamp(max=self.max_new_tokens).tolist()
        self._check_lengths(prompts, spare=1)
        if (context := self.context_length) is not None:
            limits = [min(n, context - len(p)) for n, p in zip(limits, prompts, strict=True)]
        version = self.version
        samples = self._sample_step(td, [prompt.tokens for prompt in prompts], limits)
        responses = [self._response(p, s) for p, s in zip(prompts, samples, strict=True)]
        write(td, "response", responses)
        write(td, "full", [p + r for p, r in zip(prompts, responses, strict=True)])
        td.set("stop_reason", column((s.stop_reason for s in samples), td.batch_size))
        td.set("policy_version", torch.full(td.batch_size, version, dtype=torch.int64))
        entropy = [s.entropy.float().cpu() for s in samples if s.entropy is not None]
        if len(entropy) == len(samples):
            td.set(("entropy", "response"), column(entropy, td.batch_size))

    def _sample_step(
        self, td: TensorDictBase, prompts: Sequence[Tensor], limits: Sequence[int]
    ) -> list[Sample]:
        """The replies of one step. A branched policy needs the step itself, for its groups."""
        return self.sample(prompts, limits)

    def _response(self, prompt: Transcript, sample: Sample) -> Transcript:
        tokens = sample.tokens.to("cpu", torch.int64)
        span = self.format.codec.decode(tokens.tolist())
        history = self.format.read_reply(span, prompt)
        masks = torch.ones_like(tokens, dtype=torch.bool)
        log_probs = sample.log_probs.to("cpu", torch.float32)
        return Transcript(
            history, span.text, tokens, masks, log_probs, tokens.new_tensor(span.ends)
        )

    def _write_scores(self, td: TensorDictBase) -> None:
        if has(td, ("tokens", "full")) and has(td, ("masks", "full")):
            check_sums(td)
            tokens = self._tokens(td, ("tokens", "full"))
            masks = [mask.bool() for mask in self._tokens(td, ("masks", "full"))]
        else:
            fulls = self._to_score(td)
            write(td, "full", fulls)
            tokens, masks = [full.tokens for full in fulls], [full.masks for full in fulls]
        self._check_lengths(tokens, spare=0)
        scores: list[Any] = [None] * len(tokens)
        for rows in self.micro_batches(tokens):
            part = self.log_probs([tokens[i] for i in rows], [masks[i] for i in rows])
            for i, score in zip(rows, part, strict=True):
                scores[i] = score.to("cpu", torch.float32)
        td.set(("log_probs", "full"), column(scores, td.batch_size))
        if has(td, ("tokens", "response")):
            sizes = map(len, self._tokens(td, ("tokens", "response")))
            tails = [score[len(score) - n :] for score, n in zip(scores, sizes, strict=True)]
            td.set(("log_probs", "response"), column(tails, td.batch_size))

    def _to_score(self, td: TensorDictBase) -> list[Transcript]:
        """Encode ``full``, or ``prompt`` + ``response``, with a mask on what is to be scored."""
        mode = self._mode(td, "full", "response")
        read = self._tokens if mode == "tokens" else values
        whole = has(td, (mode, "full"))
        cells: list[Any] = read(td, (mode, "full" if whole else "response"))
        if whole and (mode == "history" or not has(td, (mode, "prompt"))):
            if mode == "history":
                return [self._conversation(History(cell)) for cell in cells]
            return [_masked(full, 1) for full in self._encode(td, mode, "full")]
        if mode == "history":
            pairs = zip(values(td, (mode, "prompt")), cells, strict=True)
            return [self._conversation(History(a) + b, last_only=True) for a, b in pairs]
        fulls, codec = [], self.format.codec
        for row, (prompt, cell) in enumerate(
            zip(self._encode(td, mode, "prompt"), cells, strict=True)
        ):
            start, cell = (
                (prompt.text, cell) if mode == "text" else (prompt.tokens.tolist(), cell.tolist())
            )
            if whole and cell[: len(start)] != start:
                raise ValueError(f"{(mode, 'full')} does not start with the prompt, in row {row}.")
            rest = cell[len(start) :] if whole else cell
            span = codec.encode(rest, after="\n") if mode == "text" else codec.decode(rest)
            fulls.append(_masked(prompt + Transcript.of(span, None), max(len(prompt), 1)))
        return fulls

    def _conversation(self, history: History, last_only: bool = False) -> Transcript:
        span, mask = examples(self.format, history, last_only)[-1]
        return replace(Transcript.of(span, history, True), masks=torch.tensor(mask))

    def _mode(self, td: TensorDictBase, *parts: str) -> InputMode:
        modes = (self.input_mode,) if self.input_mode else _MODES
        for mode in modes:
            if any(has(td, (mode, part)) for part in parts):
                return mode
        wanted = " or ".join(str((mode, parts[0])) for mode in modes)
        raise KeyError(f"The policy reads {wanted}, but the keys are {list(td.keys(True))}.")

    def _encode(self, td: TensorDictBase, mode: InputMode, part: str) -> list[Transcript]:
        codec = self.format.codec
        if mode == "tokens":
            spans = (codec.decode(ids.tolist()) for ids in self._tokens(td, (mode, part)))
            return [Transcript.of(span, None) for span in spans]
        known: dict[str, Span] = {}
        rows = []
        for cell in values(td, (mode, part)):
            if mode == "text" and not isinstance(cell, str):
                raise TypeError(f"{(mode, part)} must hold strings, but has {cell!r:.80}.")
            history = History(cell) if mode == "history" else None
            key = cell if history is None else repr((history.messages, history.tools))
            if key not in known:
                known[key] = (
                    codec.start(cell, False) if history is None else self.format.prompt(history)
                )
            rows.append(Transcript.of(known[key], history, history is not None))
        return rows

    @staticmethod
    def _tokens(td: TensorDictBase, key: tuple[str, str]) -> list[Tensor]:
        """Ragged rows as they are, and a rectangular tensor's less what is only padding."""
        rows = [torch.as_tensor(row).cpu() for row in values(td, key)]
        if isinstance(td.get(key), Tensor) and has(td, "attention_mask"):
            start = 0
            if key[1] == "response" and has(td, ("tokens", "prompt")):
                start = len(values(td, ("tokens", "prompt"))[0])
            real = [keep[start : start + len(rows[0])] for keep in values(td, "attention_mask")]
            if real[0].shape != rows[0].shape:
                raise ValueError(
                    f"attention_mask does not cover {key}. It needs a column for each of the "
                    "prompt's, and then for each of the response's."
                )
            rows = [row[keep.bool().cpu()] for row, keep in zip(rows, real, strict=True)]
        if any(row.ndim != 1 or (row.is_floating_point() and len(row)) for row in rows):
            raise ValueError(f"{key} must hold one 1-D sequence of whole numbers for each row.")
        return rows

    def _check_lengths(self, rows: Sequence[Any], spare: int) -> None:
        for index, row in enumerate(rows):
            if not len(row):
                raise ValueError(f"Row {index} has no tokens. The model needs at least one.")
            if self.context_length is not None and len(row) + spare > self.context_length:
                raise ValueError(
                    f"Row {index} has {len(row)} tokens{', and needs room for a reply' * spare}, "
                    f"but the model's context holds {self.context_length}. Shorten or remove it."
                )

    def _check_settings(self) -> None:
        if self.input_mode not in (None, *_MODES):
            raise ValueError(
                f"input_mode must be one of {_MODES} or None, not {self.input_mode!r}."
            )
        if not 0 <= self.temperature < float("inf"):
            raise ValueError(f"temperature must be 0 (greedy) or more, not {self.temperature}.")
        as_count(self.max_new_tokens, "max_new_tokens")


@contextmanager
def sampling_with(
    generator: Generator, sampling: Sampling, like: ChatPolicy | Trainable | None = None
) -> Iterator[ChatPolicy]:
    """A policy for ``env.rollout`` that samples from ``generator`` with these settings.

    Args:
        generator: A ``ChatPolicy``, or any object with a ``sample`` method. If such an object
            has a torch ``generator`` of its own, the one of ``sampling`` stands in for it.
        sampling: The temperature and the random numbers.
        like: For a generator that is no ``ChatPolicy``, the policy whose ``format``,
            ``context_length``, ``max_new_tokens`` and ``version`` it has.
    """
    if _reads_own_settings(generator):
        # A sampler that forwards attributes to a wrapper seldom forwards assignments too.
        owner = getattr(getattr(generator, "sample", None), "__self__", None)
        owner = owner if isinstance(owner, ChatPolicy) else generator
        with _lending(generator, **vars(sampling)), _lending(owner, **vars(sampling)):
            yield cast(ChatPolicy, generator)
        return
    source = generator if isinstance(generator, ChatPolicy) else like
    if source is None or not isinstance(generator, Generator):
        raise TypeError(
            "Expected a policy such as TransformersWrapper, or an object with sample(prompts, "
            f"max_new_tokens, sampling) together with like=policy, not {generator!r:.80}."
        )
    own = getattr(generator, "generator", False)
    seeded = source is not generator and isinstance(own, torch.Generator | None)
    with _lending(generator, generator=sampling.generator) if seeded else nullcontext():
        yield _WithSampling(generator, sampling, source)


@contextmanager
def _lending(sampler: object, **settings: Any) -> Iterator[None]:
    own = {name: getattr(sampler, name, None) for name in settings}
    try:
        for name, value in settings.items():
            setattr(sampler, name, value)
        yield
    finally:
        for name, value in own.items():
            setattr(sampler, name, value)


def _reads_own_settings(sampler: object) -> bool:
    """Whether a user's policy has its own ``__call__``, or a ``sample`` with no ``sampling``."""
    if isinstance(sampler, ChatPolicy) and type(sampler).__call__ is ChatPolicy.__call__:
        return "sampling" not in inspect.signature(sampler.sample).parameters
    if isinstance(sampler, Generator) and not isinstance(sampler, ChatPolicy):
        only_samples = isinstance(sampler, torch.nn.Module) or not hasattr(sampler, "format")
        if only_samples and len(inspect.signature(sampler.sample).parameters) != 2:
            return False  # It may be callable for another reason, as every nn.Module is.
    return callable(sampler) and hasattr(sampler, "temperature")


def _checked(samples: Sequence[Sample], limits: Sequence[int]) -> list[Sample]:
    """A generator's replies, if they are what was asked for."""
    if len(samples) != len(limits):
        raise ValueError(
            f"The generator gave {len(samples)} replies to {len(limits)} prompts. Give one to each."
        )
    for sample, limit in zip(samples, limits, strict=True):
        if sample.tokens.ndim != 1 or sample.tokens.shape != sample.log_probs.shape:
            raise ValueError(
                f"The generator gave tokens of shape {list(sample.tokens.shape)} and log_probs of "
                f"shape {list(sample.log_probs.shape)}. Give one row, with a log-prob per token."
            )
        if len(sample.tokens) > limit:
            raise ValueError(
                f"The generator gave {len(sample.tokens)} tokens where max_new_tokens was {limit}. "
                "Stop each row at its own limit, and leave the prompt out of the reply."
            )
    return list(samples)


class _WithSampling(ChatPolicy):
    """Has sampling settings of its own, and reads every other attribute from ``source``."""

    def __init__(
        self, sampler: Generator, sampling: Sampling, source: ChatPolicy | Trainable
    ) -> None:
        self._sampler, self._source, self.generate = sampler, source, True
        self.temperature, self.generator = sampling.temperature, sampling.generator
        self.input_mode = source.input_mode if isinstance(source, ChatPolicy) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def sample(self, prompts: Any, max_new_tokens: Any, sampling: Any = None) -> list[Sample]:
        sampling = sampling or Sampling(self.temperature, self.generator)
        return _checked(self._sampler.sample(prompts, max_new_tokens, sampling), max_new_tokens)

    def log_probs(self, tokens: Any, masks: Any, *, temperature: Any = None) -> list[Tensor]:
        temperature = self.temperature if temperature is None else temperature
        return self._source.log_probs(tokens, masks, temperature=temperature)

    def session(self) -> AbstractContextManager[Any]:
        return self._sampler.session() if isinstance(self._sampler, ChatPolicy) else nullcontext()


def _masked(transcript: Transcript, start: int) -> Transcript:
    return replace(transcript, masks=torch.arange(len(transcript)) >= start)
