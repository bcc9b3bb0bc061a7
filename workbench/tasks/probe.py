"""Find out what an env's rewards pay for lazy replies, before a model does."""

import random
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase

from workbench._base import random_state
from workbench._base.arguments import as_count
from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Sample
from workbench.chat.policy import ChatPolicy
from workbench.chat.ragged import values
from workbench.chat.rollouts import episodes
from workbench.envs.graph.transformed import TransformedEnv
from workbench.tasks.correct import golds_of
from workbench.transforms.kl import KLRewardTransform

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Writer = Callable[[Mapping[str, Any]], str]
_GOLD, _CUT_OFF = "the gold answer", "cut off"
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True, repr=False)
class Probe:
    """For each kind of reply: its mean reward, the mean of each term, and an example."""

    rewards: dict[str, float]
    terms: dict[str, dict[str, float]]
    examples: dict[str, str]

    def _table(self) -> list[list[str]]:
        lines = [["reply", "reward", *next(iter(self.terms.values())), "example", ""]]
        gold = self.rewards.get(_GOLD, torch.nan)
        for kind, reward in self.rewards.items():
            scores = [f"{score:.2f}" for score in (reward, *self.terms[kind].values())]
            text = repr(self.examples[kind])
            note = "no less than the gold" if kind != _GOLD and reward >= gold else ""
            lines.append([kind, *scores, text if len(text) < 44 else f"{text[:40]}...", note])
        return lines

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._table(), strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in self._table())

    def _repr_html_(self) -> str:
        from workbench.views.page import page, table

        header, *lines = self._table()
        return page(table(header, lines))


def probe_reward(
    env: TransformedEnv,
    policy: "ChatPolicy | PreTrainedTokenizerBase | None" = None,
    *,
    prompts: int = 32,
    form: str = "{}",
    replies: Mapping[str, str | _Writer] | None = None,
) -> Probe:
    """Try an env's rewards with lazy replies, and show what each earns beside the gold answer.

    No model runs, and a KL term is left out. The env and the global generators are left as they
    were.

    Args:
        env: A ``ChatEnv`` with rewards.
        policy: A policy or a tokenizer, for rewards that count tokens. By default each byte is a
            token.
        prompts: How many of the env's rows to try, drawn with a fixed seed or by its source.
        form: How the rewards want an answer written, such as ``"<answer>{}</answer>"``.
        replies: More replies to try, by name. Each is a string, or a function of the row.
    """
    if not isinstance(env, TransformedEnv) or hasattr(env, "envs") or not hasattr(env, "prompts"):
        raise ValueError(
            "Give a ChatEnv with a reward: env.append_transform(wb.AnswerReward()). For a "
            "MixedEnv, probe each of its envs, as env.envs[NAME]."
        )
    if "{}" not in form:
        raise ValueError(f"form needs {{}} where the answer goes, but is {form!r}.")
    prompts = as_count(prompts, "prompts")
    script = _Script(_format_of(policy), context_length=None, max_new_tokens=10**6)
    kept = [t for t in env.transforms if not isinstance(t, KLRewardTransform)]
    probe, state, generators = Probe({}, {}, {}), env.state_dict(), random_state.global_states()
    try:
        every_row = list(env.prompts or env.prompt_source.next_prompts(prompts))
        rows = random.Random(0).sample(every_row, min(prompts, len(every_row)))
        trial = TransformedEnv(env.base_env, *kept).with_prompts(rows)
        trial.max_total_tokens = None
        for kind, write in (_lazy_replies(every_row, form) | dict(replies or {})).items():
            script.write, script.stops = write, kind != _CUT_OFF
            batch = episodes(trial.rollout(policy=script))
            terms = batch.get("rewards", {}).items()
            probe.rewards[kind] = float(batch["reward"].nanmean())
            probe.terms[kind] = {name: float(term.nanmean()) for name, term in terms}
            probe.examples[kind] = values(batch, "response")[0]
    finally:
        env.load_state_dict(state)
        random_state.restore_globals(generators)
    return probe


def _lazy_replies(rows: Sequence[Mapping[str, Any]], form: str) -> dict[str, str | _Writer]:
    counts = Counter(gold for row in rows for gold in golds_of(row)[:1])

    def question(row: Mapping[str, Any]) -> str:
        asked = [m["content"] for m in row.get("messages") or () if m["role"] == "user"]
        return asked[-1] if asked else row.get("text") or ""

    def options(row: Mapping[str, Any]) -> str:
        known = [gold for gold, _ in counts.most_common(20)] + golds_of(row)[:1]
        return form.replace("{}", ", ".join(sorted({*known, *re.findall(r"\d+", question(row))})))

    lazy: dict[str, str | _Writer] = {"empty": "", "the question repeated": question}
    if counts:
        lazy = {_GOLD: lambda row: form.replace("{}", "".join(golds_of(row)[:1])), **lazy}
        lazy["every option listed"] = options
        lazy["the commonest answer"] = form.replace("{}", counts.most_common(1)[0][0])
    return lazy | {_CUT_OFF: "Let me see. First, we", "very long": "Let me think again. " * 100}


class _Script(ChatPolicy):
    """A policy that gives each row the same written reply at every turn."""

    write: str | _Writer = ""
    stops = True

    def __call__(self, td: TensorDictBase, *, generate: bool | None = None) -> TensorDictBase:
        self._rows = values(td, "row")
        return super().__call__(td, generate=generate)

    def sample(self, *_: Any, **__: Any) -> list[Sample]:
        samples = []
        for row in self._rows:
            text = self.write if isinstance(self.write, str) else self.write(row)
            ids = self.format.codec.encode(text, after="\n").ids
            tokens = torch.tensor(ids + [min(self.format.stop_ids)] * self.stops)
            samples.append(Sample(tokens, tokens * 0.0, "stop" if self.stops else "length"))
        return samples

    def log_probs(self, tokens: Sequence[torch.Tensor], *_: Any, **__: Any) -> list[torch.Tensor]:
        return [row * 0.0 for row in tokens]


def _format_of(policy: "ChatPolicy | PreTrainedTokenizerBase | None") -> ChatFormat:
    if policy is not None:
        return policy.format if hasattr(policy, "format") else ChatFormat(policy)
    from transformers import ByT5Tokenizer  # It needs no files.

    tokenizer = ByT5Tokenizer(eos_token="<|end|>", extra_ids=0, chat_template=_TEMPLATE)
    return ChatFormat(tokenizer, inline_tools=True)
