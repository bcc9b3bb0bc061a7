"""``ChatEnv``: prompts go out, replies come back, and a user or a tool may answer them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict

from workbench._base.arguments import as_count
from workbench.chat.codec import Span, defuse
from workbench.chat.format import ChatFormat
from workbench.chat.history import History, Message, ToolCall
from workbench.chat.ragged import column, has, values
from workbench.chat.sources import PromptList, PromptSource, Row
from workbench.chat.transcript import Transcript, completed, issue
from workbench.envs.base import EnvBase
from workbench.envs.blocking import all_resolved
from workbench.envs.chat.prompts import Opener, UserSource, as_rows, own_copy
from workbench.envs.chat.tools import Toolbox

STATE_VERSION = 1
MAX_EPISODES = 2**17
_MANY_TURNS = 8


def _of_source(name: str) -> Any:
    return property(
        lambda env: getattr(env.prompt_source, name),
        lambda env, value: setattr(env.prompt_source, name, value),
    )


class ChatEnv(EnvBase):
    """Conversations that start from a list of prompts, each sampled by a group of rows.

    A reset takes the next ``prompts_per_batch`` prompts, and cycles through the data. A step reads
    the policy's ``full``, adds what a tool or the user says, and makes that the next ``prompt``.
    An episode is terminated when nobody has more to say, and truncated when a limit ends it. The
    reward is NaN, for "not scored", until a ``Reward`` is appended.

    Args:
        prompts: Strings, message lists, or rows as ``load_prompts`` returns them. A row with
            ``text`` or ``tokens`` in place of ``messages`` goes to the model with no template. In
            an env with no ``tools``, a row may offer its own, as schemas; calls are then not run.
            A ``PromptSource``, such as a curriculum, can take the list's place.
        group_size: How many rows get each prompt. They sit side by side in the batch.
        prompts_per_batch: How many prompts one reset takes.
        shuffle: Go through the prompts in a new order on each pass.
        seed: Decides those orders.
        system: The system message for rows that have none.
        prefill: The start of the first reply, for rows that have no ``prefill`` of their own. It
            is never trained, but rewards and the history see it as part of the reply.
        user: The user's side: ``user(history)``, or ``user(history, row)`` to get the episode's
            own copy of the data row, sync or async. It hears every reply that calls no tool, and
            returns a string or messages to go on, or None to end the episode.
        tools: Functions that the model may call, sync or async.
        max_turns: The most replies in an episode: by default 8 with a user or tools, else 1.
        max_total_tokens: The most tokens in an episode, prompt included. The model's context is
            always a limit too.
        tool_timeout: Seconds to wait for a tool, after which the model gets an error.
        max_tool_output: The most characters of a tool's result that the model is shown.

    Example:
        >>> env = ChatEnv(["What is 37 * 41?"], tools=[wb.calculator], prompts_per_batch=1)
        >>> rollout = env.rollout(policy=policy)  # [8, turns]
    """

    batch_locked = False
    _trusted = True
    prefill: str | None = None
    prompts, shuffle, seed = map(_of_source, ("prompts", "shuffle", "seed"))

    def __init__(
        self,
        prompts: Iterable[Any] | PromptSource,
        group_size: int = 8,
        prompts_per_batch: int = 8,
        shuffle: bool = True,
        seed: int = 0,
        *,
        system: str | None = None,
        prefill: str | None = None,
        user: Callable[..., Any] | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        max_turns: int | None = None,
        max_total_tokens: int | None = None,
        tool_timeout: float = 10.0,
        max_tool_output: int = 2000,
    ) -> None:
        super().__init__()
        if isinstance(prompts, PromptSource):
            self.prompt_source = UserSource(prompts)
        else:
            self.prompts = as_rows(prompts)
        self.group_size, self.prompts_per_batch = group_size, prompts_per_batch
        self.shuffle, self.seed = shuffle, seed
        self.system, self.prefill, self.user = system, prefill, user
        self.tools = Toolbox(tools, tool_timeout, max_tool_output)
        talks = user is not None or self.tools.schemas
        self.max_turns = (_MANY_TURNS if talks else 1) if max_turns is None else max_turns
        self.max_total_tokens = max_total_tokens
        self._check_settings()
        self._episode_count()
        self._groups = 0
        self._opener: Opener | None = None
        self._checked: Any = None
        self._date: str | None = None

    @cached_property
    def prompt_source(self) -> PromptSource:
        """Where resets take their prompts from. It holds ``prompts``, ``shuffle`` and ``seed``."""
        return PromptList()

    def bind(self, policy: object) -> None:
        """Take the policy's ``ChatFormat``, and refuse now whatever its model could not do later.

        ``rollout`` calls this. A policy with no format, such as a function around a wrapper,
        leaves the env bound as it was.
        """
        # A policy is any callable, so one of the user's own may lack any of these attributes.
        format = policy if isinstance(policy, ChatFormat) else getattr(policy, "format", None)
        if not isinstance(format, ChatFormat):
            self._bound()
            return
        self._check_settings()
        limits = [
            (getattr(policy, "context_length", None), "the model's context"),
            (self.max_total_tokens, "max_total_tokens"),
        ]
        limit = min(((n, what) for n, what in limits if n is not None), default=None)
        mode = getattr(policy, "input_mode", None)
        as_text = not format.has_template and mode in ("text", "tokens")
        opener = Opener(format, self.system, self.tools.schemas, limit, as_text, self.prefill)
        settings = (
            format,
            format.inline_tools,
            limit,
            as_text,
            self.system,
            self.prefill,
            self.user,
        )
        if self._checked != (checked := (*settings, id(self.prompts), len(self.prompts))):
            for history in opener.check(self.prompts):
                self._rehearse(format, history)
        self._opener, self._checked = opener, checked
        self._restore_date()

    def with_prompts(self, rows: Iterable[Any], group_size: int = 1) -> "ChatEnv":
        """A like env whose every batch is exactly ``rows``, in order. It is for evaluation.

        Its ``training_prompts`` are this env's, for a reward that learns from the data.
        """
        env = object.__new__(type(self))
        vars(env).update(vars(self), _groups=0, _checked=None, _date=None)
        vars(env).setdefault("training_prompts", self.prompts)
        env.prompt_source = PromptList(as_rows(rows), shuffle=False, seed=self.seed)
        env.group_size, env.prompts_per_batch = group_size, len(env.prompts)
        env._check_settings()
        return env

    def set_seed(self, seed: int) -> None:
        """Start the data again, in the order that ``seed`` gives."""
        super().set_seed(seed)
        if hasattr(self.prompt_source, "set_seed"):
            self.prompt_source.set_seed(seed)

    def report_rewards(self, batch: TensorDict) -> None:
        """Tell the source's ``observe``, if it has one, how a training step's episodes scored."""
        if hasattr(self.prompt_source, "observe"):
            rewards = batch["reward"].reshape(-1, self.group_size).tolist()
            self.prompt_source.observe(values(batch, "row")[:: self.group_size], rewards)

    def state_dict(self) -> dict[str, Any]:
        """The position in the data and the count of groups, as JSON values."""
        template = self._opener.format.template if self._opener else None
        dated = template is not None and template.reads_clock
        return {
            "version": STATE_VERSION,
            **self.prompt_source.state_dict(),
            "groups": self._groups,
            "date": template.now.isoformat() if template and dated else self._date,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from ``state_dict``. A template that tells the date keeps telling that day's."""
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"This ChatEnv reads states of version {STATE_VERSION}, not "
                f"{state.get('version')!r}. Use the version of workbench that wrote it."
            )
        if ("source" in state) != isinstance(self.prompt_source, UserSource):
            raise ValueError(
                "Of this env and the one that saved the state, only one has a PromptSource in "
                "place of a list. Give it the same source, or the same data."
            )
        self.prompt_source.load_state_dict(state)
        self._groups, self._date = state["groups"], state["date"]
        self._restore_date()

    def __repr__(self) -> str:
        count = len(self.prompts) or "a source's"
        return (
            f"ChatEnv({count} prompts, {self.prompts_per_batch} a batch in groups of "
            f"{self.group_size}, max_turns={self.max_turns})"
        )

    def _reset(self, td: TensorDict | None) -> TensorDict:
        self._bound()
        self._check_settings()
        fresh = torch.ones(self._episode_count(), dtype=torch.bool)
        if td is not None and has(td, "_reset"):
            fresh = td["_reset"].flatten()
        # Which of the new prompts each row gets. Rows that keep their episode are ignored later.
        slots = (fresh.cumsum(0) - 1).clamp(min=0) // self.group_size
        before = self.prompt_source.state_dict()
        try:
            drawn = self.prompt_source.next_prompts(int(slots[-1]) + 1)
            rows = [drawn[slot] for slot in slots.tolist()]
            prompts, rows = self._first_prompts(rows), list(map(own_copy, rows))
        except BaseException:  # A reset that fails or is interrupted skips no prompt.
            self.prompt_source.load_state_dict(before)
            raise
        groups, self._groups = slots + self._groups, self._groups + len(drawn)
        going_on = [False] * len(rows)
        return self._observe(prompts, rows, groups, torch.zeros_like(slots), going_on, going_on)

    def _first_prompts(self, rows: Sequence[Row]) -> list[Transcript]:
        """Begin an episode for each row. A row that comes several times is encoded once."""
        distinct = {id(row): row for row in rows}
        prompts = {key: self._bound().open(row, self.prompts) for key, row in distinct.items()}
        return [prompts[id(row)] for row in rows]

    def _step(self, td: TensorDict) -> TensorDict:
        if td.ndim != 1 or not has(td, "turn"):
            raise ValueError(
                "ChatEnv.step takes rows of what reset or step_mdp returned, with one batch "
                f"dimension, but got shape {[*td.shape]} and keys {sorted(td.keys())}."
            )
        stop_ids, fulls, rows = self._bound().format.stop_ids, completed(td), values(td, "row")
        turns = (td["turn"] + 1).tolist()
        answers = self._answers([full.history or History() for full in fulls], rows, turns)
        prompts = list(map(self._next_prompt, fulls, answers, turns))
        done = [prompt is full for prompt, full in zip(prompts, fulls, strict=True)]
        stopped = [int(full.tokens[-1]) in stop_ids for full in fulls]
        terminated = [said is None and stop for said, stop in zip(answers, stopped, strict=True)]
        out = self._observe(prompts, rows, td["group"].clone(), td["turn"] + 1, done, terminated)
        return out.set("reward", torch.full((len(td), 1), torch.nan))

    def _answers(
        self, histories: list[History], rows: list[Row], turns: list[int]
    ) -> list[History | None]:
        """What is said to each row next; None where the conversation is over."""
        # With no functions to run, a call to a tool that the row offers is a reply like any other.
        wanted = [history[-1].tool_calls if self.tools.schemas else () for history in histories]
        # No tool runs after the last turn, since the model would never see its result.
        run = [calls * (turn < self.max_turns) for calls, turn in zip(wanted, turns, strict=True)]
        results = iter(self.tools.run([call for calls in run for call in calls]))
        answers = [
            [next(results) for _ in calls] if asked else self._ask_user(history, row)
            for asked, calls, history, row in zip(wanted, run, histories, rows, strict=True)
        ]
        return [
            History(answer) if asked else _from_user(answer)
            for asked, answer in zip(wanted, all_resolved(answers), strict=True)
        ]

    def _ask_user(self, history: History, row: Row) -> Any:
        if self.user is None:
            return None
        return self.user(history, row=row) if self._user_takes_row else self.user(history)

    def _next_prompt(self, full: Transcript, answer: History | None, turn: int) -> Transcript:
        """``full`` with the answer added, or ``full`` itself if the episode ends here."""
        if not answer or turn >= self.max_turns:
            return full
        format, limit = self._bound().format, self._bound().limit
        if full.templated and full.history:
            span = format.follow(full.history, answer, int(full.tokens[-1]))
        else:
            text = "".join(message.content for message in answer)
            span = format.codec.encode(defuse(text, format.template.control), after="\n")
        prompt = full + Transcript.of(span, answer)
        return full if limit and len(prompt) >= limit[0] else prompt

    def _observe(
        self,
        prompts: Sequence[Transcript],
        rows: Sequence[Row],
        groups: torch.Tensor,
        turns: torch.Tensor,
        done: list[bool],
        terminated: list[bool],
    ) -> TensorDict:
        """What a reset or a step returns, less the reward."""
        out = TensorDict(batch_size=[len(prompts)])
        issue(out, prompts)
        if limit := self._bound().limit:
            out["tokens_left"] = torch.tensor([limit[0] - len(prompt) for prompt in prompts])
        out["row"], out["group"], out["turn"] = column(rows), groups, turns
        ended, natural = torch.tensor(done)[:, None], torch.tensor(terminated)[:, None]
        out["done"], out["terminated"], out["truncated"] = ended, natural, ended & ~natural
        return out

    def _rehearse(self, format: ChatFormat, history: History) -> None:
        """Take a made-up conversation through every kind of turn that this env can have."""
        format.parse(Span(), "", History(history.messages))
        if history.tools:
            call = ToolCall(history.tools[0].get("function", history.tools[0]).get("name", "f"))
            history += Message("assistant", tool_calls=(call,))
            format.follow(history, result := History(Message("tool", "a")), None)
            history += result
        if self.user is not None and self.max_turns > 1:
            format.follow(history + Message("assistant", "a"), History("b"), None)

    def _bound(self) -> Opener:
        if self._opener is None:
            raise ValueError(
                "A ChatEnv needs a language model's tokenizer and template. Pass a wrapper, as in "
                "env.rollout(policy=policy), or call env.bind(policy) first."
            )
        return self._opener

    def _restore_date(self) -> None:
        if self._opener and self._date:
            self._opener.format.template.now = datetime.fromisoformat(self._date)

    def _episode_count(self) -> int:
        count = int(self.prompts_per_batch) * int(self.group_size)
        name = "The number of episodes in a batch, which is the prompts times the group size,"
        return as_count(count, name, most=MAX_EPISODES)

    def _check_settings(self) -> None:
        for name in ("group_size", "prompts_per_batch", "max_turns"):
            as_count(getattr(self, name), name)
        if self.max_total_tokens is not None:
            as_count(self.max_total_tokens, "max_total_tokens")
        for name in ("system", "prefill"):
            if not isinstance(text := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a string, not {text!r:.80}.")
        if self.user is not None:
            try:
                signature = inspect.signature(self.user)
                self._user_takes_row = "row" in signature.parameters
                signature.bind("history", **{"row": {}} if self._user_takes_row else {})
            except TypeError:
                raise TypeError(
                    "user must be a function that takes (history) or (history, row), not "
                    f"{self.user!r:.80}."
                ) from None


def chat_env(env: EnvBase) -> ChatEnv:
    """The ``ChatEnv`` under any transforms."""
    base = env.base_env if isinstance(env, EnvBase) else None
    if not isinstance(base, ChatEnv):
        raise TypeError(f"Expected a ChatEnv with rewards, not {env!r:.80}.")
    return base


def _from_user(answer: Any) -> History | None:
    if answer is None:
        return None
    try:
        messages = History(answer)
        if len(messages) and all(message.role != "assistant" for message in messages):
            return messages
    except ValueError:
        pass
    raise ValueError(
        f"The user function returned {answer!r:.200}. It must return a string or user messages "
        "to go on, or None to end the episode."
    )
