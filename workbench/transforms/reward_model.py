"""A sequence classifier as a reward."""

import copy
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from workbench._base.arguments import as_count
from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message, Messages
from workbench.chat.ragged import pad
from workbench.transforms.reward import Reward
from workbench.wrappers import loading
from workbench.wrappers.padded import padded_batches

logger = logging.getLogger("workbench")


class RewardModel(Reward):
    """Gives a conversation one number. Appended to an env, it scores each finished episode.

    It reads the conversation in its own tokenizer and chat template, which need not be the
    policy's. Dropout is always off.

    Args:
        model: A transformers sequence classifier with one label.
        tokenizer: Its tokenizer, or a ``ChatFormat``.
        weight: Its weight in the reward. With 0, the score is only logged.
        name: Where the score is logged, under ``("next", "rewards")``.
        token_budget: Padded tokens in one pass through the model. It bounds memory.
        autocast: A dtype for mixed precision, or ``None``.
    """

    # What a trainer asks of any model. A classifier samples nothing.
    path, temperature, input_mode, reusing_activations = "padded", None, None, nullcontext
    _has_new_head = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        weight: float = 1.0,
        name: str = "reward_model",
        *,
        token_budget: int = 2048,
        autocast: torch.dtype | None = None,
    ) -> None:
        if model.can_generate() or model.config.num_labels != 1:
            raise ValueError(
                f"A reward model gives one number for a sequence, and this {type(model).__name__} "
                "does not. For a language model, RewardModel.from_pretrained adds a head. For a "
                "classifier with several labels, choose among them in a wb.Reward(function)."
            )
        super().__init__(self._of_episodes, weight, name, batched=True, resources=[model])
        self.format = tokenizer if isinstance(tokenizer, ChatFormat) else ChatFormat(tokenizer)
        self.model, self.tokenizer, self.autocast = model, self.format.tokenizer, autocast
        self.token_budget, self.version = as_count(token_budget, "token_budget"), 0
        self._config = model.config.get_text_config()
        self.context_length: int | None = getattr(self._config, "max_position_embeddings", None)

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
        device = loading.pick_device() if device is None else loading.as_device(device)
        if dtype is None:
            options.setdefault("autocast", loading.pick_autocast(device))
        source, dtype = os.path.expanduser(source), loading.as_dtype(dtype or torch.float32)
        try:
            config, tokenizer = (c.from_pretrained(source) for c in (AutoConfig, AutoTokenizer))
            if is_new := "SequenceClassification" not in str(config.architectures):
                config.num_labels, text = 1, config.get_text_config()
                if text.pad_token_id is None:
                    text.pad_token_id = tokenizer.pad_token_id
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                model, report = AutoModelForSequenceClassification.from_pretrained(
                    source, config=config, dtype=dtype, output_loading_info=True
                )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise ValueError(
                f"The reward model {source!r} cannot be loaded: {error!s:.240}\nGive the hub id or "
                "the folder of a whole classifier or language model, with any adapters merged."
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
    def device(self) -> torch.device:
        return self.model.device

    def parameters(self) -> list[nn.Parameter]:
        """The weights to train."""
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    @torch.no_grad()
    def score(self, conversations: Iterable[Messages]) -> Tensor:
        """A score for each conversation, given as a ``History`` or as a list of messages."""
        if self._has_new_head and not self.version:
            logger.warning("This reward model's head is untrained. Fit it with wb.RewardTrainer.")
            self._has_new_head = False
        return self.score_tokens([self.encode(each) for each in conversations]).cpu()

    def encode(self, conversation: Messages) -> Tensor:
        """The token ids that the model reads for a conversation."""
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
        scores, pad_id = torch.zeros(len(rows), device=self.device), self._config.pad_token_id
        # transformers finds the end of a row by the pad id. Without one, each row goes alone.
        budget = 0 if pad_id is None else self.token_budget
        self.model.eval()
        for part in padded_batches([len(row) for row in rows], budget):
            ids, real = pad([rows[row].to(self.device) for row in part], value=pad_id or 0)
            with torch.autocast(self.device.type, self.autocast, self.autocast is not None):
                logits = self.model(input_ids=ids, attention_mask=real.long()).logits
            scores[part] = logits[:, 0].float()
        return scores

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer and a plain sequence classifier, with any adapters merged."""
        has_adapters = hasattr(self.model, "merge_and_unload")
        whole = copy.deepcopy(self.model).merge_and_unload() if has_adapters else self.model
        whole.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _of_episodes(self, history: list[Any], prompt: list[str], response: list[str]) -> Tensor:
        rows = zip(history, prompt, response, strict=True)
        return self.score(
            own or History(asked) + Message("assistant", said) for own, asked, said in rows
        )
