"""Use a reward function that was written for TRL."""

from collections.abc import Callable, Mapping
from typing import Any

from workbench.chat.ragged import values
from workbench.data.prompts import Row
from workbench.envs.acting import Policy
from workbench.envs.base import EnvBase
from workbench.transforms.reward import EPISODE, Reward

# Names that a function may ask for though the data has no such column, and what it then gets.
_STAND_INS = {"solution": "answer", "target": "answer", "question": "prompt", "problem": "prompt"}
_OFFERED = {*_STAND_INS, *EPISODE}
_LOGGERS = dict.fromkeys(("log_metric", "log_extra"), lambda *args, **kwargs: None)
_TRAINER = {"trainer_state": None, **_LOGGERS}


class TRLReward(Reward):
    """A ``Reward`` for a function with TRL's signature, ``f(prompts, completions, **columns)``.

    It is called once a batch with ``prompts``, ``completions``, ``completion_ids`` and a list for
    each column, under the name and with the type that it has in the data. It may be async.
    ``solution`` and ``target`` stand for ``answer`` where the data has no such column.
    ``trainer_state`` is None, and ``log_metric`` and ``log_extra`` do nothing.

    Args:
        fn: The function. It returns a list of scores, with None for "not scored".
        weight: As for ``Reward``.
        name: As for ``Reward``.
        conversational: Pass prompts and completions as lists of messages, as TRL does for a chat
            data set. Set it to False for a function that expects strings.

    Example:
        >>> env = env.append_transform(wb.TRLReward(trl.rewards.think_format_reward, weight=0.1))
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        weight: float = 1.0,
        name: str | None = None,
        *,
        conversational: bool = True,
    ) -> None:
        super().__init__(fn, weight, name, batched=True)
        self.conversational = conversational
        self._trl_fn, self._wanted, self._wants_all = fn, set(self._parameters), self._takes_all
        supplied = ("prompts", "completions", "completion_ids", *_STAND_INS, *_TRAINER)
        self._parameters = {k: v for k, v in self._parameters.items() if k not in supplied}
        self._takes_all, self.fn = True, self._adapted
        self._replaced: set[str] = set()

    def bind(self, env: EnvBase, policy: Policy | None) -> None:
        if (rows := getattr(env, "prompts", ())) is not self._checked:
            self._replaced |= {name for row in rows for name in _as_given(row)}
            for name in self._replaced:
                self._parameters.pop(name, None)
        super().bind(env, policy)

    def _arguments(
        self, step: Any, rows: list[Any], texts: list[str], ended: list[int]
    ) -> list[dict[str, Any]]:
        tokens, masks = values(step, ("tokens", "full")), values(step, ("masks", "full"))
        calls = []
        for i, given in zip(ended, super()._arguments(step, rows, texts, ended), strict=True):
            call = {key: given.get(_STAND_INS.get(key, key)) for key in self._wanted & _OFFERED}
            columns = {**dict.fromkeys(self._replaced), **call, **rows[i], **_as_given(rows[i])}
            call |= {k: v for k, v in columns.items() if isinstance(k, str) and k != "prompt"}
            call["completion_ids"] = tokens[i][int(masks[i].int().argmax()) :].tolist()
            call["prompts"], call["completions"] = given["prompt"], given["response"]
            if self.conversational and rows[i].get("messages") and given["history"] is not None:
                history = given["history"]
                # The env may have put a system message before the row's own.
                start = len(rows[i]["messages"]) + (
                    history[0].role == "system" != rows[i]["messages"][0]["role"]
                )
                call["prompts"] = history[:start].to_messages()
                call["completions"] = [{**m.to_dict(), "content": m.text} for m in history[start:]]
            calls.append(call)
        return calls

    def _adapted(self, **given: Any) -> Any:
        given |= _TRAINER
        given = {k: v for k, v in given.items() if self._wants_all or k in self._wanted}
        try:
            return self._trl_fn(**given)
        except (TypeError, AttributeError) as error:
            if self.conversational:
                error.add_note("If the function expects strings, pass conversational=False.")
            raise


def _as_given(row: Any) -> Mapping[str, Any]:
    return row.as_given() if isinstance(row, Row) else {}
