"""A transformers model as a policy: loading, saving and copying it. ``runner.py`` runs it."""

import os
from typing import TYPE_CHECKING, Any, Self

import torch

from workbench._base.arguments import as_count
from workbench.chat import interfaces
from workbench.chat.interfaces import Bucket, Probe, Trainable
from workbench.distributed import ranks, sync
from workbench.distributed.sync import causal_lm
from workbench.wrappers import adapters, loading, memory
from workbench.wrappers.runner import MAX_TOKENS, Runner


class TransformersWrapper(Runner):
    """Samples from a causal language model and scores tokens, each distinct prefix once.

    The sampled distribution is ``softmax(logits / temperature)``, and so is the trained one.
    Dropout is off in both, whatever mode the model is in, and of the checkpoint's generation
    settings only the stop ids are read. The model is checked here, and again whenever it has been
    changed; one that the prefix tree would get wrong runs on padded batches.

    Args:
        model: A transformers causal language model, with or without peft adapters.
        tokenizer: Its tokenizer, or a ``ChatFormat``.
        path: ``"tree"`` (raises if it would be wrong), ``"padded"``, or ``"auto"``.
        token_budget: Tokens in one pass through the model. It bounds the memory of training, and
            changes no result. Without one, it is planned from the free memory, up to 1024 on a CPU
            and 8192 on a GPU, and the plan may shrink the cache and turn checkpointing on.
        cache_tokens: Tokens in the KV cache. It bounds the memory of sampling.
        autocast: A dtype for mixed precision, or ``None``.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
        seed: Seeds a generator of the policy's own. Without one, torch's global one is used.
        **options: ``temperature``, ``max_new_tokens``, ``input_mode`` and ``generate``, as for
            ``ChatPolicy``; ``inline_tools`` and ``template_args``, as for ``ChatFormat``.
    """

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
                and a GPU computes in bfloat16. There, the frozen base under adapters is held in
                bfloat16 too. A dtype given here is used for everything.
            lora: Train only adapters: a rank (for every linear layer) or a ``peft.LoraConfig``.
            model_options: For ``AutoModelForCausalLM.from_pretrained``, such as ``revision``.
            **options: For the constructor.
        """
        lora = adapters.as_config(lora)
        if options.get("token_budget") is not None:  # A model can take minutes to load.
            as_count(options["token_budget"], "token_budget", most=MAX_TOKENS)
        device = loading.as_device(device)
        frozen = None
        if dtype is None and options.setdefault("autocast", loading.pick_autocast(device)):
            frozen = loading.pick_autocast(device)
            dtype = frozen if lora is not None and adapters.leaves_base_alone(vars(lora)) else None
        dtype = loading.as_dtype(dtype or torch.float32)
        model, tokenizer = loading.load(name, dtype, frozen, **model_options or {})
        if lora is not None:
            model = loading.with_lora(model, lora, options.get("seed"))
        adapters.note_base(model)
        memory.refuse_loading(model, device)
        return cls(model.to(device), tokenizer, **options)

    def reference(self) -> Self:
        """A frozen copy, for a KL term. With LoRA it shares the base model's memory."""
        self._follow_model()
        if self._shards is None:
            twin = self._twin(adapters.frozen(self.model))
            twin._shared_base = adapters.SharedBase(twin.model, self.model)
        else:
            twin = self._twin(self._shards.gather("cpu").requires_grad_(False))
            twin._shard(self.device.type)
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
        """Write the model and the tokenizer. Adapters go alone if they fit their stored base."""
        if (shards := self._shards) is None:
            loading.save(self.model, self.tokenizer, folder)
        else:
            ranks.on_first_rank(lambda: loading.save(shards.gather("cpu"), self.tokenizer, folder))

    def __repr__(self) -> str:
        return (
            f"TransformersWrapper({type(causal_lm(self.model)).__name__}, "
            f"path={self.route.path!r}, device={str(self.device)!r}, "
            f"temperature={self.temperature}, max_new_tokens={self.max_new_tokens})"
        )


if TYPE_CHECKING:
    _fits: tuple[type[Trainable], type[interfaces.Generator], type[interfaces.WeightReceiver]]
    _fits = TransformersWrapper, TransformersWrapper, TransformersWrapper
