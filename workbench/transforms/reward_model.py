"""A sequence classifier as a reward."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, Self, cast

import torch
from safetensors import SafetensorError
from tensordict import TensorDictBase
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from workbench._base.arguments import as_count
from workbench._base.progress import bars_as_text
from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message, Messages
from workbench.chat.interfaces import Trainable
from workbench.distributed import ranks
from workbench.distributed.shards import Shards, check_same
from workbench.transforms.reward import Reward
from workbench.wrappers import adapters, live, loading
from workbench.wrappers.classifier import Classifier, segments
from workbench.wrappers.planned import Retrying

logger = logging.getLogger("workbench")


class RewardModel(Reward, Retrying):
    """Gives a conversation one number. Appended to an env, it scores each finished episode.

    It reads the conversation in its own tokenizer and chat template, which need not be the
    policy's. Dropout is always off.

    Args:
        model: A transformers sequence classifier with one label.
        tokenizer: Its tokenizer, or a ``ChatFormat``.
        weight: Its weight in the reward. With 0, the score is only logged.
        name: Where the score is logged, under ``("next", "rewards")``.
        path: ``"auto"`` computes each distinct prefix once where that is exact for the model, and
            ``"padded"`` never does.
        token_budget: Tokens in one pass through the model. It bounds memory.
        autocast: A dtype for mixed precision, or ``None``.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
    """

    # What a trainer asks of any model. A classifier samples nothing.
    temperature, input_mode, reusing_activations = None, None, nullcontext
    _shards: Shards | None = None  # Set by `wb.shard`.
    _has_new_head = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        weight: float = 1.0,
        name: str = "reward_model",
        *,
        path: Literal["auto", "padded"] = "auto",
        token_budget: int | None = None,
        autocast: torch.dtype | None = None,
        gradient_checkpointing: bool = False,
    ) -> None:
        if model.can_generate() or model.config.num_labels != 1:
            raise ValueError(
                f"A reward model gives one number for a sequence, and this {type(model).__name__} "
                "does not. For a language model, RewardModel.from_pretrained adds a head. For a "
                "classifier with several labels, choose among them in a wb.Reward(function)."
            )
        if path not in ("auto", "padded"):
            raise ValueError(f"path must be 'auto' or 'padded', not {path!r}.")
        if token_budget is None:
            token_budget = 1024 if model.device.type == "cpu" else 8192
        super().__init__(self._of_episodes, weight, name, batched=True, resources=[model])
        self.format = tokenizer if isinstance(tokenizer, ChatFormat) else ChatFormat(tokenizer)
        self.tokenizer, self.autocast = self.format.tokenizer, autocast
        self.token_budget, self.version = as_count(token_budget, "token_budget"), 0
        self._classifier = Classifier(model, path == "auto", self._separator())
        self.context_length = self._classifier.context_length
        self.gradient_checkpointing = gradient_checkpointing

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        /,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        lora: Any = None,
        seed: int = 0,
        **options: Any,
    ) -> Self:
        """Load a sequence classifier, or put a new head on a language model.

        Args:
            source: A hub id or a folder.
            device: By default CUDA, then MPS, then the CPU.
            dtype: By default the weights are float32, and a GPU computes in bfloat16.
            lora: Train only the head and adapters: a rank or a ``peft.LoraConfig``.
            seed: Seeds a new head and new adapters.
            **options: For the constructor.
        """
        lora = adapters.as_config(lora)
        device = loading.pick_device() if device is None else loading.as_device(device)
        if dtype is None:
            options.setdefault("autocast", loading.pick_autocast(device))
        source, dtype = os.path.expanduser(source), loading.as_dtype(dtype or torch.float32)
        try:
            if adapters.stored_config(source, {}):
                raise ValueError("It holds only adapters.")
            config, tokenizer = (c.from_pretrained(source) for c in (AutoConfig, AutoTokenizer))
            if is_new := "SequenceClassification" not in str(config.architectures):
                config.num_labels, text = 1, config.get_text_config()
                if text.pad_token_id is None:
                    text.pad_token_id = tokenizer.pad_token_id
            with torch.random.fork_rng(devices=[]), bars_as_text():
                torch.default_generator.manual_seed(seed)
                model, report = AutoModelForSequenceClassification.from_pretrained(
                    source, config=config, dtype=dtype, output_loading_info=True
                )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise ValueError(
                f"The reward model {source!r} cannot be loaded: {error!s:.240}\nGive the hub id or "
                "the folder of a whole classifier or language model. For a run with LoRA, make one "
                "with `workbench export RUN --out DIR`."
            ) from error
        body, weights = f"{model.base_model_prefix}.", model.named_parameters()
        head = {key: w for key, w in weights if not key.startswith(body) or ".pooler." in key}
        if missing := set(report["missing_keys"]).difference(head if is_new else ()):
            raise ValueError(f"{source!r} has no weights for {min(missing)}. Use a whole model.")
        if lora is not None:
            model = loading.with_lora(model, lora, seed)
            for weight in head.values():
                weight.requires_grad_()
        loaded = cls(model.to(device), tokenizer, **options)
        loaded._has_new_head = is_new
        return loaded

    @property
    def model(self) -> Any:
        return self._classifier.model

    @property
    def path(self) -> str:
        """``"tree"`` or ``"padded"``."""
        return "tree" if self._classifier.on_tree else "padded"

    @property
    def device(self) -> torch.device:
        return self.model.device

    def parameters(self) -> list[nn.Parameter]:
        """The weights to train."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def __call__(self, given: Any) -> Any:
        """``score``, unless it is given stored steps, as any transform may be."""
        return super().__call__(given) if isinstance(given, TensorDictBase) else self.score(given)

    @torch.no_grad()
    def score(self, conversations: Iterable[Messages]) -> Tensor:
        """A score for each conversation: a ``History``, messages, or a row with ``messages``."""
        if self._has_new_head and not self.version:
            logger.warning("This reward model's head is untrained. Fit it with wb.RewardTrainer.")
            self._has_new_head = False
        rows = [self.encode(each) for each in conversations]
        return self.within_memory(lambda: self.score_tokens(rows)).cpu()

    def encode(self, conversation: Messages) -> Tensor:
        """The token ids that the model reads for a conversation."""
        if isinstance(conversation, Mapping) and "messages" in conversation:
            conversation = History(conversation["messages"], conversation.get("tools") or ())
        history, tokenizer = History(conversation), self.tokenizer
        if len(history) < 2 or history[-1].role == "user":
            raise ValueError(
                f"A conversation to score needs a prompt and a reply, unlike {history!r:.120}. "
                "Give a list of conversations, each a list of messages."
            )
        if self.format.has_template:
            self.format.template.verify(history)
            ids = self.format.codec.start(self.format.template.render(history, reply=False)).ids
        else:
            texts = "\n\n".join(message.text for message in history[:-1]), history[-1].text
            if tokenizer.sep_token:  # An encoder such as BERT reads a pair of texts.
                ids = tokenizer.encode(*texts, split_special_tokens=True)
            else:
                ids = tokenizer.encode("".join(texts), split_special_tokens=True)
                ids += [tokenizer.eos_token_id]
        if self.context_length and len(ids) > self.context_length:
            raise ValueError(
                f"A conversation has {len(ids)} tokens, but the reward model's context holds "
                f"{self.context_length}. Shorten it, or use a model with a longer context."
            )
        return torch.tensor(ids)

    def score_tokens(self, rows: Sequence[Tensor]) -> Tensor:
        """A score for each row of token ids, with a gradient."""
        if self._shards:
            return self._score_on_ranks(list(rows))
        scores = torch.zeros(len(rows), device=self.device)
        for part in self._classifier.passes([[row] for row in rows], self.token_budget):
            scores[part] = self._one_pass([rows[row] for row in part])
        return scores

    def micro_batches(self, pairs: Sequence[Sequence[Tensor]]) -> list[list[int]]:
        """The pairs' numbers, in batches that keep to the token budget on each rank."""
        ways = ranks.count() if self._shards else 1
        return self._classifier.passes(pairs, self.token_budget * ways)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer and a plain sequence classifier, with any adapters merged."""

        def write() -> None:
            whole: Any = self._shards.gather("cpu") if self._shards else self.model
            if hasattr(whole, "merge_and_unload"):
                whole = copy.deepcopy(whole).merge_and_unload()
            with bars_as_text():
                whole.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

        ranks.on_first_rank(write) if self._shards else write()

    def _separator(self) -> int | None:
        """The token that ends the first of a pair's segments, if the model is told of those."""
        if self.format.has_template or not self.tokenizer.sep_token:
            return None
        pair, separator = self.tokenizer("a", "b"), self.tokenizer.sep_token_id
        if not any(own := pair.get("token_type_ids", ())):
            return None
        if own != segments(torch.tensor(pair["input_ids"]), separator).tolist():
            raise ValueError(
                "This tokenizer numbers a pair's segments otherwise than BERT's does. Call the "
                "model yourself, in a wb.Reward(function, batched=True)."
            )
        return separator

    def _one_pass(self, rows: Sequence[Tensor]) -> Tensor:
        with live.precision(self.device.type, self.autocast):
            return self._classifier.scores(rows, self.gradient_checkpointing)

    def _may_retry(self) -> bool:
        return not self._shards

    def _shard(self, device: str) -> None:
        self._shards = Shards(cast(Trainable, self), device)

    @ranks.collective
    def _score_on_ranks(self, rows: list[Tensor]) -> Tensor:
        assert self._shards
        check_same(rows)

        def at_each_token(own: Sequence[Tensor], _: object) -> list[Tensor]:
            pairs = zip(self._one_pass(own), own, strict=True)
            return [score.expand(len(row)) for score, row in pairs]

        passes = self._classifier.passes([[row] for row in rows], self.token_budget)
        zeros = torch.zeros(sum(map(len, rows)), device=self.device)
        found = self._shards.score(at_each_token, [(row, row) for row in rows], passes, zeros)
        return torch.stack([scores[0] for scores in found])

    def _of_episodes(self, history: list[Any], prompt: list[str], response: list[str]) -> Tensor:
        rows = zip(history, prompt, response, strict=True)
        return self.score(
            own or History(asked) + Message("assistant", said) for own, asked, said in rows
        )
