"""Finds out how a model can be run exactly, by trying each way against a plain forward pass."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from workbench._base.devices import is_out_of_memory
from workbench._native.tree import PrefixTree
from workbench.chat.interfaces import Sampling
from workbench.distributed.sync import causal_lm
from workbench.wrappers import adapters, live
from workbench.wrappers.padded import PaddedModel
from workbench.wrappers.replies import Replies
from workbench.wrappers.tree.attention import Inexact
from workbench.wrappers.tree.decoding import TreeDecoder
from workbench.wrappers.tree.model import TreeModel

logger = logging.getLogger("workbench")

_Decode = Callable[[list[Tensor], Replies], int]
_Score = Callable[[list[Tensor], list[Tensor], float, bool], tuple[Tensor, int]]
_FAILURES = (AttributeError, TypeError, ValueError, RuntimeError, LookupError, StopIteration)


@dataclass(frozen=True)
class Route:
    """How to run one model."""

    path: str  # "tree" or "padded"
    reason: str | None = None  # Why the tree would be wrong.
    linear_head: bool = False
    cached: bool = True  # Whether padded sampling can use the model's own cache.
    viewed: bool = True  # False for hooks that tell the model's own modules from a view's.


def choose_route(model: nn.Module, path: str) -> Route:
    """The fastest way that agrees with a plain forward pass. Raises if there is none."""
    adapters.check(model)
    name, reason = type(causal_lm(model)).__name__, None
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast(next(model.parameters()).device.type, enabled=False),
    ):
        if path != "padded":
            try:
                return _try_tree(model, insist=path == "tree")
            except _FAILURES as error:
                reason = _reason(error)
            notice = f"{name} cannot use the prefix tree: {reason}."
            if path == "tree":
                raise ValueError(f"{notice} Use path='auto'.")
        for viewed, cached in product((True, False), repeat=2):
            padded = PaddedModel(model, viewed)
            decode = padded.decode if cached else padded.decode_uncached
            try:
                _compare(model, partial(decode, rows=[0, 1]), padded.score)
            except _FAILURES as error:
                if is_out_of_memory(error):
                    raise
                fault = error
                continue
            if reason is not None:
                logger.warning(f"{notice} Using the slower padded path.")
            return Route("padded", reason, cached=cached, viewed=viewed)
    if not isinstance(fault, Inexact):
        raise fault
    raise ValueError(
        f"{name} cannot be trained: {fault}. Its attention or a hook on it is not causal, or it "
        "stays random in evaluation mode. Use a causal language model, without such hooks."
    )


def _reason(error: Exception) -> str:
    """Why the tree failed. Running out of memory says nothing about the model, so it is raised."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, Inexact):
        return str(error)
    if isinstance(error, NotImplementedError):
        return f"torch lacks a kernel for it on this device ({str(error).partition('.')[0]})"
    return "its attention cannot be replaced"


def _try_tree(model: nn.Module, insist: bool) -> Route:
    if getattr(causal_lm(model).config.get_text_config(), "attn_temperature_tuning", False):
        raise Inexact("it scales attention by a token's index, not by its position")
    # The tree runs the trunk and the head apart, so a hook around either would not see its input.
    trunk = causal_lm(model).get_decoder()
    around = [m for m in model.modules() if trunk in m.modules() and "_orig_mod" not in m._modules]
    hooked = live.is_hooked(*around)
    if hooked and not insist:
        raise Inexact("a hook or a forward of your own surrounds its layers")
    # The trial is short and has no backward pass, so it could miss what these two do.
    attention = ALL_ATTENTION_FUNCTIONS.get(trunk.config._attn_implementation)
    is_stock = attention is None or str(attention.__module__).startswith("transformers.")
    if not is_stock and not insist:
        raise Inexact("it has an attention function of your own")
    if live.has_backward_hooks(model) and not insist:
        raise Inexact("a backward hook would see the sum of several rows' gradients")
    hooked = hooked or live.is_hooked(*causal_lm(model).get_output_embeddings().modules())
    linear_head = _inspect_branches(TreeModel(model)) and not hooked
    decoder = TreeDecoder(model, linear_head=linear_head, token_budget=64, cache_tokens=64)
    _compare(model, decoder.decode, TreeModel(model, linear_head=linear_head).score)
    return Route("tree", linear_head=linear_head)


def _inspect_branches(model: TreeModel) -> bool:
    """Raise if one branch reaches another. Return whether the head is ``lm_head`` alone."""
    tree = PrefixTree()
    first, second = (tree.insert(prompt.numpy()) for prompt in _prompts(model.model))
    embedding = model.model.get_input_embeddings()
    embedded: list[Tensor] = []

    def embed(ids: Tensor, stock: Callable[[Tensor], Tensor] = embedding.forward) -> Tensor:
        embedded.append(stock(ids).detach().requires_grad_())
        return embedded[-1].clone()

    # A leak may be too small to see in the outputs, but only without one is a gradient exactly 0.
    embedding.forward = embed
    with torch.enable_grad():
        hidden = model.hidden(tree, 0, len(tree))
        (influence,) = torch.autograd.grad(hidden[second[-1], 0], embedded[0])
    if influence[0, first[-1]].any():
        raise Inexact("its layers carry information from one branch to another")
    loud = 30 * hidden[-2:]  # Large enough to show a soft cap.
    return torch.equal(model.logits(loud), model.model.get_output_embeddings()(loud))


def _compare(model: nn.Module, decode: _Decode, score: _Score) -> None:
    prompts = _prompts(model)
    replies = Replies([3, 2], frozenset(), Sampling(1.0, torch.Generator().manual_seed(0)))
    decode(prompts, replies)
    samples = replies.samples()
    rows = [torch.cat([p, sample.tokens]) for p, sample in zip(prompts, samples, strict=True)]
    masks = [torch.arange(len(row)) >= len(p) for row, p in zip(rows, prompts, strict=True)]
    wanted, size = [], 0.0
    for row, mask in zip(rows, masks, strict=True):
        logits = live.plain_logits(model, row)[:-1].cpu()
        wanted.append(logits.float().log_softmax(-1).gather(1, row[1:, None])[mask[1:], 0])
        size = max(size, float(logits.nan_to_num(neginf=0.0).abs().max()))
    tolerance = 0.05 * (1 + size) if live.is_rounded(model) else min(1e-3, 2e-5 + 1e-4 * size)
    sampled = torch.cat([sample.log_probs for sample in samples])
    scored = score(rows, masks, 1.0, False)[0][:, 0].cpu()
    gap = float((torch.stack([sampled, scored]) - torch.cat(wanted)).abs().max())
    if not gap <= tolerance:
        raise Inexact(f"its log-probs are off a plain forward pass by {gap:.1g}")


def _prompts(model: Any) -> list[Tensor]:
    """Two prompts of different lengths that share their start."""
    words = model.get_input_embeddings().weight.shape[0]
    ids = torch.arange(1, 10) * (words // 11 or 1) % words
    return [ids[:5], torch.cat([ids[:3], ids[5:]])]
