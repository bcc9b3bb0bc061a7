"""Runs the package's paths on a device, and compares each with plain float32 on the CPU."""

import copy
import gc
import importlib.util
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from workbench._base import devices
from workbench.buffers.replay_buffer import ReplayBuffer
from workbench.buffers.tensor_storage import LazyTensorStorage
from workbench.envs.chat.env import ChatEnv
from workbench.objectives.returns import gae
from workbench.training.trainer import GRPOTrainer
from workbench.transforms.reward import Reward
from workbench.wrappers import loading
from workbench.wrappers.transformers import TransformersWrapper

# The limits for a log-prob's gap in nats, and for a gradient's as a share of its length. Rounding
# alone gives SmolLM2-135M about (2e-5, 3e-4) in float32, and (0.1, 0.2) in bfloat16.
_EXACT, _ROUNDED = (1e-3, 3e-3), (0.5, 0.4)
_OPENING = "The capital of France is"
_ENDINGS = (" Paris, on the Seine.", " Paris.", " not Rome, which is in Italy.")


class _NotApplicable(Exception):
    pass


@dataclass(frozen=True)
class Row:
    """One check. Its ``result`` is ``"ok"``, ``"FAILED"`` or ``"skipped"``."""

    name: str
    precision: str
    gap: float | None
    limit: float
    result: str
    note: str = ""


class SelfTest:
    """Iterating over it runs the checks. An error in one of them is that row's result."""

    def __init__(self, model: str, device: str | None = None) -> None:
        self.name, self.device = model, loading.as_device(device)
        self.plain, tokenizer = loading.load(model, torch.float32)
        self.path = TransformersWrapper(self.plain, tokenizer).path
        opening = tokenizer.encode(_OPENING)
        endings = (tokenizer.encode(text, add_special_tokens=False) for text in _ENDINGS)
        self.rows = [torch.tensor(opening + ending) for ending in endings]
        self.masks = [torch.arange(len(row)) >= len(opening) for row in self.rows]

    def __iter__(self) -> Iterator[Row]:
        # In float32 the limits are tight. In bfloat16, they are of the kernels that training uses.
        precisions = {"float32": _ROUNDED if devices.uses_tf32(self.device) else _EXACT}
        if devices.has_bfloat16(self.device):
            precisions["bfloat16"] = _ROUNDED
        for precision, (nats, share) in precisions.items():
            self.dtype = "float32" if precision == "float32" else None
            checks: dict[str, tuple[Callable[[], float], float]] = {
                "sampling over two turns": (self._sampling, nats),
                "scoring on the tree": (partial(self._scoring, "tree"), nats),
                "scoring, padded": (partial(self._scoring, "padded"), nats),
                "gradient": (self._gradient, share),
                "gradient, checkpointed": (partial(self._gradient, checkpointed=True), share),
                "gradient of LoRA": (partial(self._gradient, lora=4), share),
            }
            yield from (_run(name, precision, *check) for name, check in checks.items())
        yield _run("step, save, resume, step", precision, self._training, 1e-3)
        yield _run("memory plan", precision, self._memory, 0.2)
        yield _run("replay buffer and gae", "float32", self._returns, 1e-4)

    def _load(self, **options: Any) -> TransformersWrapper:
        gc.collect()  # The last check's model.
        usual: dict[str, Any] = {"path": self.path, "max_new_tokens": 4, "seed": 0}
        load = TransformersWrapper.from_pretrained
        return load(self.name, device=self.device, dtype=self.dtype, **usual | options)

    @torch.no_grad()
    def _sampling(self) -> float:
        policy, rows, gaps = self._load(), self.rows, []
        with policy.session():  # The second turn reads the first one's cache.
            for _ in range(2):
                samples, before = policy.sample(rows, [6, 3, 5]), rows
                rows = [torch.cat([r, s.tokens]) for r, s in zip(rows, samples, strict=True)]
                for prompt, row, sample in zip(before, rows, samples, strict=True):
                    gaps.append(sample.log_probs - _log_probs(self.plain, row)[len(prompt) :])
                rows = [torch.cat([row, row[1:4]]) for row in rows]
        return float(torch.cat(gaps).abs().max())

    @torch.no_grad()
    def _scoring(self, path: str) -> float:
        if path == "tree" != self.path:
            raise _NotApplicable("this model cannot use the tree")
        found = torch.cat(self._load(path=path).log_probs(self.rows, self.masks)).cpu()
        return float((found - self._plain_scores(self.plain)).abs().max())

    def _gradient(self, checkpointed: bool = False, lora: int | None = None) -> float:
        if lora and not importlib.util.find_spec("peft"):
            raise _NotApplicable("peft is not installed")
        policy = self._load(gradient_checkpointing=checkpointed, lora=lora)
        plain = loading.with_lora(copy.deepcopy(self.plain), lora, 0) if lora else self.plain
        weights = [weight for weight in plain.parameters() if weight.requires_grad]
        if lora:  # Half of each new adapter is 0, which leaves the other half with no gradient.
            generator = torch.Generator().manual_seed(0)
            for weight, twin in zip(weights, policy.parameters(), strict=True):
                twin.data.copy_(weight.data.normal_(0, 0.01, generator=generator))
        with policy.accumulating():
            torch.cat(policy.log_probs(self.rows, self.masks)).sum().backward()
        total = self._plain_scores(plain).sum()
        wanted = torch.autograd.grad(total, weights, materialize_grads=True)
        return _worst_share(map(_gradient_of, policy.parameters()), wanted)

    def _training(self) -> float:
        """Two steps of GRPO with a restart between them, against plain AdamW on their gradients."""
        start = [weight.detach() for weight in self.plain.parameters() if weight.requires_grad]
        start = start[-10:]  # The others are frozen, to keep the checkpoint small.
        moves = [torch.zeros_like(weight) for weight in start]
        optimizer = torch.optim.AdamW(moves, 1e-3, weight_decay=0, foreach=False)

        def follow(_: object) -> None:
            for move, weight in zip(moves, policy.parameters(), strict=True):
                move.grad = _gradient_of(weight)
            optimizer.step()

        with tempfile.TemporaryDirectory() as out:
            options: dict[str, Any] = dict(out=out, resume=True, callbacks=[follow], warmup=0)
            for steps in (1, 2):
                policy = self._load()
                for weight in policy.parameters()[: -len(start)]:
                    weight.requires_grad_(False)
                env = ChatEnv([_OPENING], 4, 1).append_transform(Reward(_arbitrary))
                trainer = GRPOTrainer(policy, env, lr=1e-3, entropy=0.01, **options)
                trainer.train(steps, progress=False)
        found = (w.detach().cpu() - s for w, s in zip(policy.parameters(), start, strict=True))
        return _worst_share(found, moves)

    def _memory(self) -> float:
        module = torch.get_device_module(self.device)
        if not hasattr(module, "max_memory_allocated"):
            raise _NotApplicable("this device reports no peak")
        policy = self._load(token_budget=1024)
        plan = policy.plan_memory()
        others = module.memory_allocated(self.device) - plan.needs.held
        # Rows that share nothing and fill one pass. Only the second step starts with Adam's state.
        rows = [torch.arange(256) % 200 + start for start in range(4)]
        masks = [torch.arange(256) > 0] * 4
        optimizer = torch.optim.AdamW(policy.parameters(), 0, fused=True)
        for _ in range(2):
            module.reset_peak_memory_stats(self.device)
            with policy.accumulating():
                torch.cat(policy.log_probs(rows, masks)).sum().backward()
            optimizer.step()
        planned = plan.needs.held + plan.needs.optimizer + plan.training
        return abs(planned / (module.max_memory_allocated(self.device) - others) - 1)

    def _returns(self) -> float:
        numbers = torch.randn(4, 6, 40, 1, generator=torch.Generator().manual_seed(0))
        steps = dict(zip(("reward", "value", "next_value"), numbers[:3], strict=True))
        steps |= {"done": numbers[3] > 1, "terminated": numbers[3] > 1.5}
        buffer = ReplayBuffer(LazyTensorStorage(8, device=self.device), seed=0)
        for _ in range(2):  # The second write wraps round.
            slots = buffer.extend(TensorDict(steps, [6]))
        found, _ = gae(**buffer[slots], gamma=0.9, lmbda=0.8)
        wanted = steps["reward"] + 0.9 * steps["next_value"] * ~steps["terminated"] - steps["value"]
        for t in reversed(range(39)):
            wanted[:, t] += 0.9 * 0.8 * ~steps["done"][:, t] * wanted[:, t + 1]
        return float((found.cpu() - wanted).abs().max())

    def _plain_scores(self, model: Any) -> Tensor:
        return torch.cat([_log_probs(model, row) for row in self.rows]) * torch.cat(self.masks)


def _run(name: str, precision: str, check: Callable[[], float], limit: float) -> Row:
    try:
        gap = check()
    except _NotApplicable as reason:
        return Row(name, precision, None, limit, "skipped", str(reason))
    except Exception as error:
        note = f"{type(error).__name__}: {loading.brief(error)}"
        return Row(name, precision, None, limit, "FAILED", note)
    return Row(name, precision, gap, limit, "ok" if gap <= limit else "FAILED")


def _log_probs(model: Any, row: Tensor) -> Tensor:
    """One row through the stock model. The first token gets 0."""
    log_probs = model(input_ids=row[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return torch.cat([torch.zeros(1), log_probs.gather(1, row[1:, None])[:, 0]])


def _gradient_of(weight: Tensor) -> Tensor:
    return torch.zeros(weight.shape) if weight.grad is None else weight.grad.to("cpu", copy=True)


def _worst_share(found: Iterable[Tensor], wanted: Iterable[Tensor]) -> float:
    """The largest gap of any one tensor, as a share of its length."""
    pairs = zip(found, wanted, strict=True)
    gaps, lengths = torch.tensor([[(a - b).norm(), b.norm()] for a, b in pairs]).T
    return float((gaps / lengths.clamp(min=0.01 * lengths.max())).max())  # Some are only rounding.


def _arbitrary(response: str) -> float:
    return zlib.crc32(response.encode()) / 2**32
