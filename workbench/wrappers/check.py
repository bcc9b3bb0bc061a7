"""Whether a model and its template can be trained correctly."""

import copy
import os
from typing import Any

import torch
from torch import Tensor

from workbench.chat.check import Finding, Status, check_format
from workbench.wrappers import live, memory
from workbench.wrappers.transformers import TransformersWrapper


class Report(list[Finding]):
    """The findings of ``wb.check``."""

    @property
    def ok(self) -> bool:
        """False if training this model would be wrong."""
        return all(finding.status != "fail" for finding in self)

    def __repr__(self) -> str:
        width = max(len(finding.name) for finding in self)
        lines = [f"{f.status:<4}  {f.name:<{width}}  {f.detail}" for f in self]
        verdict = "This model can be trained." if self.ok else "Training this model would be wrong."
        return "\n".join([*lines, verdict])


def check(model: TransformersWrapper | str | os.PathLike[str], **options: Any) -> Report:
    """Run the contract's checks on a policy, or on a hub id or folder loaded with ``options``."""
    if isinstance(model, str | os.PathLike):
        policy = TransformersWrapper.from_pretrained(model, **options)
    elif isinstance(model, TransformersWrapper) and not options:
        policy = model
    else:
        raise TypeError(
            "check takes a hub id or a folder, with options to load it, or a TransformersWrapper "
            f"with none. It got a {type(model).__name__} and the options {list(options)}."
        )
    findings = [*check_format(policy.format), check_vocabulary(policy)]
    try:
        return Report([*findings, _path(policy), *_agreement(policy), _memory(policy)])
    except (ValueError, FloatingPointError) as error:  # The model has changed since it was wrapped.
        return Report([*findings, Finding("log-probs", "fail", str(error))])


def check_vocabulary(policy: TransformersWrapper) -> Finding:
    known, words = len(policy.tokenizer), len(policy.model.get_input_embeddings().weight)
    if known > words:
        fix = "Use the model's own tokenizer, or call resize_token_embeddings."
        # An added token, such as one for images, does no harm until a prompt holds it.
        status: Status = "fail" if policy.tokenizer.vocab_size > words else "note"
        return Finding("vocabulary", status, f"{known} tokens, but {words} embeddings. {fix}")
    context = f"{policy.context_length} tokens" if policy.context_length else "no limit"
    return Finding("vocabulary", "ok", f"Every token has an embedding. The context is {context}.")


def _path(policy: TransformersWrapper) -> Finding:
    if policy.path == "tree":
        detail = "It matches a plain forward pass, and no branch reaches another."
        return Finding("prefix tree", "ok", detail)
    detail = (
        f"Not used: {policy.route.reason or 'path=padded'}. The padded path is exact, but slower."
    )
    return Finding("prefix tree", "note", detail)


def _memory(policy: TransformersWrapper) -> Finding:
    plan = copy.copy(policy).plan_memory()
    try:
        memory.refuse_training(plan, policy.model)
    except MemoryError as error:
        return Finding("memory", "note", str(error))
    return Finding("memory", "ok", str(plan))


@torch.inference_mode(False)
def _agreement(original: TransformersWrapper) -> list[Finding]:
    policy = copy.copy(original)
    policy.temperature, policy.generator = 0.7, torch.Generator().manual_seed(0)
    words = len(policy.model.get_input_embeddings().weight)
    room = min(24, (policy.context_length or 48) // 2)
    texts = ["Once upon a time, there was", "Once upon a time, there was", "Once upon a hill"]
    prompts = [torch.tensor(policy.tokenizer.encode(text)[:room]) % words for text in texts]
    samples = policy.sample(prompts, [room] * len(prompts))
    rows = [torch.cat([p, sample.tokens]) for p, sample in zip(prompts, samples, strict=True)]
    masks = [torch.arange(len(row)) >= len(p) for row, p in zip(rows, prompts, strict=True)]
    finding = _gap(policy, rows, masks, torch.cat([sample.log_probs for sample in samples]))
    if finding.status != "ok" or policy.autocast or live.is_rounded(policy.model):
        return [finding]
    return [finding, *_gradients(policy, rows, masks)]


@torch.no_grad()
def _gap(
    policy: TransformersWrapper, rows: list[Tensor], masks: list[Tensor], sampled: Tensor
) -> Finding:
    with policy.auditing(len(rows[0])) as gaps:
        scored = torch.cat(policy.log_probs(rows, masks)).cpu()[torch.cat(masks)]
    gap = max([float((scored - sampled).abs().max()), *gaps])

    detail = f"Sampling, training and the model's own forward differ by at most {gap:.1e}."
    if gap <= 1e-3:
        return Finding("log-probs", "ok", detail)
    if (policy.autocast or live.is_rounded(policy.model)) and gap <= 1:
        return Finding("log-probs", "note", f"{detail} That is 16-bit rounding; float32 has none.")
    return Finding("log-probs", "fail", f"{detail} Try dtype='float32' and path='padded'.")


@torch.enable_grad()
def _gradients(
    policy: TransformersWrapper, rows: list[Tensor], masks: list[Tensor]
) -> list[Finding]:
    """Compares a few of the first layer's, which have come back through all the others."""
    most = policy.model.get_input_embeddings().weight.numel()
    weights = [weight for weight in policy.parameters() if weight.numel() < most][:4]
    if not weights or policy.path != "tree" or policy._shards:
        return []
    fast = torch.cat(policy.log_probs(rows, masks, temperature=1.0)).sum()
    if not fast.requires_grad:
        detail = "No trained weight affects the output. Unmerge or enable the adapters."
        return [Finding("gradients", "fail", detail)]

    def gradient(total: Tensor) -> Tensor:
        parts = torch.autograd.grad(total, weights, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    plain = [
        live.plain_logits(policy.model, row[:-1]).log_softmax(-1)[mask[1:], row[mask]]
        for row, mask in zip(rows, masks, strict=True)
    ]
    found, wanted = gradient(fast), gradient(torch.cat(plain).sum())
    off = float((found - wanted).norm() / wanted.norm().clamp(min=1e-12))
    detail = f"They differ from those of the model's own forward by {off:.1e} of their length."
    if off <= 1e-2:
        return [Finding("gradients", "ok", detail)]
    return [Finding("gradients", "fail", f"{detail} Use path='padded'.")]
