"""Plain functions as reward terms for chat episodes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from workbench.chat.history import Message
from workbench.chat.ragged import column, values
from workbench.chat.rollouts import replies
from workbench.chat.sources import HasPrompts
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.envs.blocking import all_resolved, resolved
from workbench.envs.graph.terms import RewardTerm
from workbench.envs.graph.view import View
from workbench.envs.records import Key

# What an episode supplies. These win over columns of the same name.
EPISODE = ("response", "prompt", "history", "stop_reason", "response_tokens")


class Reward(RewardTerm):
    """Scores each finished episode with a function, sync or async.

    The function takes by name any of these, or `**kwargs` for all of them:

    - `response`: the last reply, as a user would read it;
    - `prompt`: the row's last user message, or its text;
    - `answer`, and the row's other columns;
    - `history`: the whole conversation, or None for a row of bare text;
    - `stop_reason`: `"stop"` or `"length"`;
    - `response_tokens`: how many tokens the policy sampled in the episode.

    It returns a number, or None for "not scored". The rows of an async function run together.

    Args:
        fn: The function.
        weight: Its weight in `("next", "reward")`; 0 only logs it. For a function that returns
            a dict of terms, a dict of their weights.
        name: Where it is logged, under `("next", "rewards")`. By default, the function's name.
        batched: Call it once, with a list for each argument. It then returns a list.
        shaping: Count it only where something else gave a score, and not in evaluation.
        reasons: The function returns a score and a text, which the token view shows.
        resources: Names or objects that it needs alone when transforms run concurrently.
    """

    at_episode_end = True
    in_keys = ("done",)

    def __init__(
        self,
        fn: Callable[..., Any],
        weight: float | Mapping[str, float] = 1.0,
        name: str | None = None,
        *,
        batched: bool = False,
        shaping: bool = False,
        reasons: bool = False,
        resources: Sequence[object] = (),
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Reward takes a function, such as f(response, answer), not {fn!r}.")
        if isinstance(fn, RewardTerm):
            raise TypeError(
                f"A {type(fn).__name__} is a reward already. Give it its weight, and append it to "
                "the env with no Reward around it."
            )
        self.fn, self.batched, self.resources, self._gives_reasons = fn, batched, resources, reasons
        self._label = name or _name_of(fn)
        self._fields = list(weight) if isinstance(weight, Mapping) else None
        if isinstance(weight, Mapping):
            if not weight:
                raise ValueError(f"The weights of {self._label} are empty. Name each of its terms.")
            weights = {f"{name}_{k}" if name else k: value for k, value in weight.items()}
        super().__init__(weights if self._fields else {self._label: weight}, shaping=shaping)  # type: ignore[dict-item]
        self.root_keys = ["row", "history", "text", "tokens", "offsets", "masks", "stop_reason"]
        self._parameters, self._takes_all = _parameters_of(fn, self._label)
        self._checked: Any = None

    @property
    def out_keys(self) -> list[Key]:  # type: ignore[override]
        return self.term_keys + [("reasons", next(iter(self.weights)))] * self._gives_reasons

    def bind(self, env: EnvBase, policy: Policy | None) -> None:
        if not isinstance(env, HasPrompts):
            raise TypeError(
                f"{self} scores a ChatEnv's replies, but the env is a {type(env).__name__}. "
                "For other envs, subclass wb.RewardTerm."
            )
        if (rows := env.prompts) is self._checked:
            return
        for name, required in self._parameters.items():
            if not required or name in EPISODE or not rows:
                continue
            lacking = next((i for i, row in enumerate(rows) if name not in row), None)
            if lacking is not None or all(row[name] is None for row in rows):
                have = [key for key, value in rows[lacking or 0].items() if value is not None]
                who = "no row has one" if lacking is None else f"row {lacking} has no such column"
                raise ValueError(
                    f"The reward function {self._label} takes {name!r}, but {who}. Add the column, "
                    f"give the argument a default, or use one of {sorted({*EPISODE, *have})}."
                )
        self._checked = rows

    def step(self, root: View, td: View) -> None:
        ended = td["done"].flatten().nonzero().flatten().tolist()
        scores = torch.full((td.batch_size.numel(), len(self.weights)), torch.nan)
        reasons = [""] * len(scores)
        if ended:
            step = root.to_tensordict()
            rows, texts = values(step, "row"), replies(step)
            # Without its place in the batch, a row is still known by its prompt.
            places = [f"row {i} (prompt {_prompt_of(rows[i])!r:.80})" for i in ended]
            results = self._call(self._arguments(step, rows, texts, ended), places)
            for i, place, result in zip(ended, places, results, strict=True):
                if self._gives_reasons and result is not None:
                    if not (isinstance(result, tuple) and len(result) == 2):
                        raise TypeError(f"it must return (score, reason), not {result!r:.200}")
                    result, reasons[i] = result[0], str(result[1])
                scores[i] = self._terms(result, f"{place}, with the response {texts[i]!r:.80}")
        for key, term in zip(self.term_keys, scores.T, strict=True):
            td[key] = term.reshape(*td.batch_size, 1).contiguous()
        if self._gives_reasons:
            td[self.out_keys[-1]] = column(reasons, td.batch_size)

    def _arguments(
        self, step: Any, rows: list[Any], texts: list[str], ended: list[int]
    ) -> list[dict[str, Any]]:
        talked = step.get(("history", "full"), None) is not None
        histories = values(step, ("history", "full")) if talked else [None] * len(rows)
        reasons, masks = values(step, "stop_reason"), values(step, ("masks", "full"))
        calls = []
        for i in ended:
            given = {key: value for key, value in rows[i].items() if isinstance(key, str)}
            own = texts[i], _prompt_of(rows[i]), histories[i], reasons[i], int(masks[i].sum())
            given.update(zip(EPISODE, own, strict=True))
            if lacking := [
                k for k, needed in self._parameters.items() if needed and k not in given
            ]:
                raise ValueError(  # A PromptSource's rows are not known when the env is bound.
                    f"it takes {lacking[0]!r}, but the row of {given['prompt']!r:.80} has no such "
                    "column. Add the column, or give the argument a default"
                )
            calls.append(
                {k: v for k, v in given.items() if self._takes_all or k in self._parameters}
            )
        return calls

    def _call(self, calls: list[dict[str, Any]], places: list[str]) -> list[Any]:
        if self.batched:
            names = {name: None for call in calls for name in call}
            results = self.fn(**{name: [call.get(name) for call in calls] for name in names})
            results = resolved(results)
            listed = results.tolist() if hasattr(results, "tolist") else results
            if not isinstance(listed, list | tuple) or len(listed) != len(calls):
                raise ValueError(
                    f"with batched=True it must return a list of {len(calls)} scores, one for "
                    f"each response, but returned {results!r:.200}"
                )
            return list(listed)

        def failure(error: Exception, place: str) -> Exception:
            error.add_note(f"The reward function {self._label} was scoring {place}.")
            return error

        async def finish(result: Any, place: str) -> Any:
            try:
                return await result
            except Exception as error:
                raise failure(error, place)  # noqa: B904

        results = []
        for call, place in zip(calls, places, strict=True):
            try:
                results.append(self.fn(**call))
            except Exception as error:
                raise failure(error, place)  # noqa: B904
        pairs = zip(results, places, strict=True)
        return all_resolved(finish(r, place) if inspect.isawaitable(r) else r for r, place in pairs)

    def _terms(self, result: Any, place: str) -> torch.Tensor:
        if self._fields is None or result is None:
            parts = [result] * len(self.weights)
        elif isinstance(result, Mapping) and set(result) <= set(self._fields):
            parts = [result.get(field) for field in self._fields]
        else:
            raise ValueError(
                f"it must return a dict of the terms {self._fields}, but returned "
                f"{result!r:.200} for {place}"
            )
        scores = torch.full((len(parts),), torch.nan)
        for i, (part, (name, weight)) in enumerate(zip(parts, self.weights.items(), strict=True)):
            if part is None:
                continue
            size = part.size if hasattr(part, "flat") else getattr(part, "numel", lambda: 1)()
            if not hasattr(part, "__float__") or isinstance(part, str) or size != 1:
                raise TypeError(
                    f"{name} returned {part!r:.200} for {place}. Return a number, or None for not "
                    "scored. To return a dict, give its weights: Reward(fn, {'term': 1.0})"
                )
            number = float(part.item() if hasattr(part, "item") else part)
            scores[i] = torch.tensor(number, dtype=torch.float64).float()
            if weight != 0 and not scores[i].isfinite():
                raise ValueError(
                    f"{name} returned {number} for {place}. Return a finite number, or None for "
                    "not scored"
                )
        return scores


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__)
    return "score" if name == "<lambda>" else name


def _parameters_of(fn: Callable[..., Any], label: str) -> tuple[dict[str, bool], bool]:
    """Whether each named argument is required, and whether there is a `**kwargs`."""
    named, takes_all = {}, False
    target = fn.forward if isinstance(fn, torch.nn.Module) else fn
    for name, parameter in inspect.signature(target).parameters.items():
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.POSITIONAL_ONLY and required:
            raise TypeError(
                f"The reward function {label} takes {name!r} by position only, but arguments are "
                "passed by name. Wrap it, as in: lambda response: fn(response)."
            )
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            named[name] = required
        takes_all |= parameter.kind is parameter.VAR_KEYWORD
    return named, takes_all


def _prompt_of(row: Mapping[str, Any]) -> str:
    for message in reversed(row.get("messages") or ()):
        message = message if isinstance(message, Message) else Message.from_dict(message)
        if message.role == "user":
            return message.content
    return row.get("text") or ""
