"""The token view: conversations with a colour on every sampled token."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, groupby
from typing import Any, cast

from tensordict import TensorDictBase

from workbench._base.arguments import as_count
from workbench.chat.interfaces import Trainable
from workbench.chat.ragged import values
from workbench.views.colors import TokenValues
from workbench.views.episodes import Color, Episode, Scale, coloured, flatten, members, read
from workbench.views.page import View, apart, bar, count, escape, visible
from workbench.views.pairs import as_episodes, is_pair

Colouring = Color | TokenValues | Sequence[Any] | Callable[..., Sequence[Any]]

MAX_TOKENS = 20_000
_PROMPT_LINES = 6
_RECORDED = ("log_prob", "entropy", "kl")
# An untrusted notebook removes the style sheet, but keeps these.
_AS_WRITTEN = "white-space:pre-wrap;font-family:monospace"


def show(
    rollout: TensorDictBase | Sequence[Any],
    color: Colouring = "mask",
    *,
    policy: Trainable | None = None,
    max_episodes: int = 32,
    max_tokens: int = MAX_TOKENS,
    display: bool = True,
) -> View:
    """Show conversations or pairs, token by token: as HTML in a notebook, else as text.

    A group's prompt is shown once, above its samples. Hover over a token for its id and values.

    Args:
        rollout: A ``ChatEnv`` rollout, its episodes, what a policy returns, or a list of pairs
            or of conversations to imitate.
        color: What to colour the sampled tokens by: ``"mask"``, ``"log_prob"``, ``"advantage"``,
            ``"entropy"``, ``"kl"``, or the name of another ``(name, "full")`` of the episodes.
            Advantages are group z-scores unless the rollout has its own, and where it has credit
            for each token, ``"advantage"`` shows that. For other values, pass a ``TokenValues``,
            such as those of ``wb.colors``, or only its ``values``.
        policy: For a list, the policy that gives its tokens and log-probs. A colour from
            ``wb.colors`` needs none.
        max_episodes: The most episodes to show. The view says what it leaves out.
        max_tokens: The most tokens to show, over all episodes.
        display: If False, only return the view.

    Returns:
        The view, whose ``html`` and ``text`` are strings.
    """
    max_episodes = as_count(max_episodes, "max_episodes")
    max_tokens = as_count(max_tokens, "max_tokens")
    color = as_color(color)
    if isinstance(rollout, list | tuple):
        format = getattr(policy, "format", None) or (
            color.format if isinstance(color, TokenValues) else None
        )
        if format is None or not rollout:
            raise TypeError(
                "Pass what env.rollout(policy=policy) returns, or one or more pairs or "
                "conversations with policy=, whose tokenizer and template turn them into tokens."
            )
        # Models score only the rows that are shown. A list of values has rows for all of them.
        is_list = isinstance(color, TokenValues) and not callable(color.values)
        each, noun = (2, "pair") if is_pair(rollout[0]) else (1, "conversation")
        rows = rollout if is_list else rollout[: -(-max_episodes // each)]
        batch = flatten(as_episodes(rows, format, policy))
        order = list(range(len(batch) + each * (len(rollout) - len(rows))))
        title = count(len(rollout), noun)
    else:
        batch = flatten(cast(TensorDictBase, rollout))
        groups = members(batch)
        sampled = sum(int(mask.sum()) for mask in values(batch, ("masks", "full")))
        title = f"{count(len(batch), 'episode')} in {count(len(groups), 'group')}"
        title += f", {count(sampled, 'sampled token')}"
        # A shuffled batch is shown with each group's samples together.
        order = [index for indices in groups.values() for index in indices]
    view = token_view(batch, order, color, title, max_episodes, max_tokens)
    if display:
        view.display()
    return view


def as_color(color: Colouring) -> Color | TokenValues:
    if isinstance(color, str | TokenValues):
        return color
    return TokenValues(getattr(color, "__name__", "value"), color)


def token_view(
    batch: TensorDictBase,
    rows: list[int],
    color: Color | TokenValues,
    title: str,
    max_episodes: int = 64,
    max_tokens: int = MAX_TOKENS,
) -> View:
    """The view of some rows of a flattened rollout."""
    shown = _fitting(read(batch, rows[:max_episodes]), max_tokens)
    shown, color, scale = coloured(color, batch, shown)
    note = ""
    if len(shown) < len(rows):
        limit = "max_episodes" if len(shown) == max_episodes else "max_tokens"
        note = f"Showing {len(shown)} of {len(rows):,} episodes. "
        note += f"For the rest, raise {limit} in wb.show, or index the rollout."
    body = bar(f"<b>{title}</b>", legend(color, scale))
    body += f'{_cards(shown, color, scale, max_tokens)}<div class="dim">{note}</div>'
    plain, ansi = (
        "\n".join([title, *_lines(shown, color, scale, max_tokens, tty), note]).strip()
        for tty in (False, True)
    )
    return View(body, plain, ansi=ansi)


def _fitting(episodes: list[Episode], max_tokens: int) -> list[Episode]:
    """The first episodes, as many as fit in the budget, and at least one."""
    kept: list[Episode] = []
    for episode in episodes:
        max_tokens -= len(episode.ids) - (
            episode.start if kept and _prompt(kept[-1]) == _prompt(episode) else 0
        )
        if kept and max_tokens < 0:
            break
        kept.append(episode)
    return kept


def legend(color: Color, scale: Scale) -> str:
    def chip(value: float, text: str, kind: str = "chip") -> str:
        return f'<span class="{kind}" style="background-color:{scale.css(value)}">{text}</span>'

    if color == "mask":
        chips = chip(1, "sampled, and trained on"), '<span class="chip dim">context only</span>'
        return f'<span class="end">{apart(chips)}</span>'
    stops = ",".join(scale.css(scale.low + (scale.high - scale.low) * i / 8) for i in range(9))
    ramp = f'<span class="ramp" style="background:linear-gradient(90deg,{stops})"></span>'
    ramp += f'{chip(scale.low, "&emsp;", "bare")}<span class="bare"> to </span>'
    ramp += chip(scale.high, "&emsp;", "bare")
    low, high = (f'<span class="dim">{end:.3g}</span>' for end in (scale.low, scale.high))
    return f'<span class="end">{escape(scale.label)}&ensp;{low}{ramp}{high}</span>'


def _cards(episodes: list[Episode], color: Color, scale: Scale, max_tokens: int) -> str:
    """A card for each group: its prompt, and then a line for each sample."""
    parts = []
    for first, samples in _groups(episodes):
        parts.append(f'<div class="card">{bar(*map(escape, _group_facts(first)))}')
        prompt, _ = _ranges(first, max_tokens)
        breaks = [i + 1 for i in prompt if "\n" in first.pieces[i]]
        fold = max([prompt.stop - 300, *breaks[-_PROMPT_LINES - 1 : -_PROMPT_LINES]])
        text = spans(first, prompt, color, scale)
        if fold > prompt.start + 10:
            earlier = spans(first, range(prompt.start, fold), color, scale)
            summary = count(fold - prompt.start, "earlier token")
            text = f"<details><summary>{summary}</summary>{earlier}</details>"
            text += spans(first, range(fold, prompt.stop), color, scale)
        parts.append(line('<span class="dim">prompt</span>', _left_out(prompt.start) + text))
        for episode in samples:
            _, reply = _ranges(episode, max_tokens)
            text = spans(episode, reply, color, scale) + _left_out(len(episode.ids) - reply.stop)
            side = f'<span class="dim">{escape(episode.side or f"#{episode.index}")}</span>'
            if not math.isnan(episode.reward):
                side += f"&ensp;reward <b>{episode.reward:.3g}</b>"
            parts.append(line(side, text, "\n".join(_facts(episode, color))))
        parts.append("</div>")
    return "".join(parts)


def line(side: str, text: str, facts: str = "") -> str:
    """A line of a card. ``side`` and ``text`` are HTML."""
    listed = apart(f"<span>{escape(fact)}</span>" for fact in facts.split("\n"))
    right = f'<div class="facts dim">{listed}</div>' if facts else ""
    left = f'<div class="side">{side}</div>' if side else ""
    middle = f'<div class="text" style="{_AS_WRITTEN}">{text}</div>'
    return f'<div class="line" style="padding:4px 12px">{left}{middle}{right}</div>'


def spans(episode: Episode, tokens: range, color: Color, scale: Scale) -> str:
    parts, is_scored = [], not math.isnan(episode.reward)
    for i in tokens:
        text, hover = escape(episode.pieces[i]), f"token {i}, id {episode.ids[i]}"
        if not episode.sampled[i]:
            parts.append(f'<span title="{hover}">{text}</span>')
            continue
        own = {name: row[i] for name, row in episode.scores.items()}
        if "log_prob" in own:
            hover += f"&#10;probability {math.exp(min(own['log_prob'], 0)):.3g}"
        own |= {} if episode.side else {"advantage": episode.advantage}
        for name, value in own.items():
            is_blank = name in ("advantage", "credit") and not is_scored and not value
            figure = "not measured" if is_blank or math.isnan(value) else f"{value:.4g}"
            hover += f"&#10;{escape(name)} {figure}"
        fill = f"background-color:{scale.css(episode.value(color, i))}"
        text = text.replace("\n", "<i></i>\n")
        parts.append(f'<span class="on" style="{fill}" title="{hover}">{text}</span>')
    return "".join(parts)


def _lines(
    episodes: list[Episode], color: Color, scale: Scale, max_tokens: int, tty: bool
) -> Iterator[str]:
    """The same for a terminal. Sampled text is in «», and has a colour on a tty."""
    for first, samples in _groups(episodes):
        prompt, _ = _ranges(first, max_tokens)
        yield "\n" + visible(" · ".join(_group_facts(first)))
        yield _indented(
            _left_out(prompt.start) + visible("".join(first.pieces[prompt.start : prompt.stop]))
        )
        for episode in samples:
            _, reply = _ranges(episode, max_tokens)
            facts = [] if math.isnan(episode.reward) else [f"reward {episode.reward:.3g}"]
            if color in _RECORDED and any(episode.sampled):
                scores = list(compress(episode.scores[color], episode.sampled))
                facts.append(f"mean {color} {sum(scores) / len(scores):.3g}")
            label = episode.side or f"#{episode.index}"
            yield visible(f"  {label} {' · '.join(facts + _facts(episode, color))}".rstrip())
            text = ""
            for on, run in groupby(reply, episode.sampled.__getitem__):
                shade = scale if tty and on else None
                pieces = (painted(episode.pieces[i], episode.value(color, i), shade) for i in run)
                text += f"«{''.join(pieces)}»" if on else "".join(pieces)
            yield _indented(text + _left_out(len(episode.ids) - reply.stop))


def painted(text: str, value: float, scale: Scale | None) -> str:
    """Text for a terminal, in the colour of the value if there is a scale."""
    if scale is None:
        return visible(text)
    rgb, opacity = scale.shade(value)
    # Black on a tint of white, from the 256 colours that every terminal has.
    red, green, blue = (round(5 - 5 * min(1.4 * opacity, 1) * (1 - part / 255)) for part in rgb)
    start = f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m"
    return "\n".join(f"{start}{part}\x1b[0m" for part in visible(text).split("\n"))


def _indented(text: str) -> str:
    return "    " + text.rstrip("\n").replace("\n", "\n    ")


def _prompt(episode: Episode) -> tuple[int, list[int]]:
    return episode.group, episode.ids[: episode.start]


def _groups(episodes: list[Episode]) -> Iterator[tuple[Episode, list[Episode]]]:
    for _, group in groupby(episodes, _prompt):
        samples = list(group)
        yield samples[0], samples


def _ranges(episode: Episode, max_tokens: int) -> tuple[range, range]:
    """The tokens to show of the prompt and of the rest: those nearest to where they meet."""
    start, size = episode.start, len(episode.ids)
    end = min(size, max(max_tokens, start + (max_tokens + 1) // 2))
    return range(max(end - max_tokens, 0), start), range(start, end)


def _left_out(tokens: int) -> str:
    return f" [{count(tokens, 'token')} left out: raise max_tokens] " if tokens else ""


def _group_facts(episode: Episode) -> list[str]:
    answer = " ".join(str(episode.answer).split())
    short = answer if len(answer) <= 60 else "…" + answer[-60:]
    kind = {"": "Group", "reply": "Conversation"}.get(episode.side, "Pair")
    return [f"{kind} {episode.group}"] + [f"answer: {short}"] * (episode.answer is not None)


def _facts(episode: Episode, color: Color) -> list[str]:
    totals = []
    if color in episode.scores and color not in _RECORDED:
        own = [v for v in compress(episode.scores[color], episode.sampled) if not math.isnan(v)]
        totals = [f"sum {sum(own):.3g}, mean {sum(own) / len(own):.3g}"] if own else []
    if episode.side:
        return totals
    verdict = "not scored" if math.isnan(episode.reward) else f"advantage {episode.advantage:+.2f}"
    terms = episode.terms if len(episode.terms) > 1 else {}
    named = [f"{name} {'–' if math.isnan(v) else format(v, '.3g')}" for name, v in terms.items()]
    reasons = [f"{name}: {' '.join(text.split())}" for name, text in episode.reasons.items()]
    return [*totals, verdict, *named] + ["cut off"] * episode.truncated + reasons
