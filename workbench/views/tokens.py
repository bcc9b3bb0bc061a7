"""The token view: conversations with a colour on every sampled token."""

import math
from collections.abc import Iterator
from itertools import compress, groupby

from tensordict import TensorDictBase

from workbench._base.arguments import as_count
from workbench.chat.ragged import values
from workbench.views.episodes import Color, Episode, Scale, flatten, members, read, scale_for
from workbench.views.page import View, count, escape, visible

MAX_TOKENS = 20_000
_PROMPT_LINES = 6


def show(
    rollout: TensorDictBase,
    color: Color = "mask",
    *,
    max_episodes: int = 32,
    max_tokens: int = MAX_TOKENS,
    display: bool = True,
) -> View:
    """Show a rollout's conversations, token by token: as HTML in a notebook, else as text.

    A group's prompt is shown once, above its samples. Hover over a token for its id and values.

    Args:
        rollout: A ``ChatEnv`` rollout, its episodes, or what a policy returns.
        color: What to colour the sampled tokens by: ``"mask"``, ``"log_prob"``, ``"advantage"``,
            ``"entropy"`` or ``"kl"``. Advantages are group z-scores unless the rollout has its own,
            and where it has credit for each token, ``"advantage"`` shows that.
        max_episodes: The most episodes to show. The view says what it leaves out.
        max_tokens: The most tokens to show, over all episodes.
        display: If False, only return the view.

    Returns:
        The view, whose ``html`` and ``text`` are strings.
    """
    max_episodes = as_count(max_episodes, "max_episodes")
    max_tokens = as_count(max_tokens, "max_tokens")
    batch = flatten(rollout)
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


def token_view(
    batch: TensorDictBase,
    rows: list[int],
    color: Color,
    title: str,
    max_episodes: int = 64,
    max_tokens: int = MAX_TOKENS,
) -> View:
    """The view of some rows of a flattened rollout."""
    shown = _fitting(read(batch, rows[:max_episodes]), max_tokens)
    scale = scale_for(color, shown)
    note = ""
    if len(shown) < len(rows):
        limit = "max_episodes" if len(shown) == max_episodes else "max_tokens"
        note = f"Showing {len(shown)} of {len(rows):,} episodes. "
        note += f"For the rest, raise {limit} in wb.show, or index the rollout."
    body = f'<div class="bar"><b>{title}</b>{legend(color, scale)}</div>'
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
    if color == "mask":
        chip = (
            f'<span class="chip" style="background:{scale.css(1)}">sampled, and trained on</span>'
        )
        return f'<span class="end">{chip} <span class="chip dim">context only</span></span>'
    stops = ",".join(scale.css(scale.low + (scale.high - scale.low) * i / 8) for i in range(9))
    ramp = f'<span class="ramp" style="background:linear-gradient(90deg,{stops})"></span>'
    ramp += '<span class="bare"> to </span>'
    low, high = (f'<span class="dim">{end:.3g}</span>' for end in (scale.low, scale.high))
    return f'<span class="end">{scale.label}&ensp;{low}{ramp}{high}</span>'


def _cards(episodes: list[Episode], color: Color, scale: Scale, max_tokens: int) -> str:
    """A card for each group: its prompt, and then a line for each sample."""
    parts = []
    for first, samples in _groups(episodes):
        head = "".join(f"<span>{escape(fact)}</span>" for fact in _group_facts(first))
        parts.append(f'<div class="card"><div class="bar">{head}</div>')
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
            side = f'<span class="dim">#{episode.index}</span>'
            if not math.isnan(episode.reward):
                side += f"&ensp;reward <b>{episode.reward:.3g}</b>"
            parts.append(line(side, text, "\n".join(_facts(episode))))
        parts.append("</div>")
    return "".join(parts)


def line(side: str, text: str, facts: str = "") -> str:
    """A line of a card. ``side`` and ``text`` are HTML."""
    right = f'<div class="facts dim">{escape(facts)}</div>' if facts else ""
    left = f'<div class="side">{side}</div>' if side else ""
    return f'<div class="line">{left}<div class="text">{text}</div>{right}</div>'


def spans(episode: Episode, tokens: range, color: Color, scale: Scale) -> str:
    parts = []
    for i in tokens:
        text, hover = escape(episode.pieces[i]), f"token {i}, id {episode.ids[i]}"
        if not episode.sampled[i]:
            parts.append(f'<span title="{hover}">{text}</span>')
            continue
        hover += f"&#10;probability {math.exp(min(episode.scores['log_prob'][i], 0)):.3g}"
        hover += "".join(f"&#10;{name} {row[i]:.4g}" for name, row in episode.scores.items())
        hover += f"&#10;advantage {episode.advantage:.4g}"
        fill, text = scale.css(episode.value(color, i)), text.replace("\n", "<i></i>\n")
        parts.append(f'<span class="on" style="background:{fill}" title="{hover}">{text}</span>')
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
            if color in episode.scores and any(episode.sampled):
                scores = list(compress(episode.scores[color], episode.sampled))
                facts.append(f"mean {color} {sum(scores) / len(scores):.3g}")
            yield visible(f"  #{episode.index} " + " · ".join(facts + _facts(episode)))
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
    return [f"Group {episode.group}"] + [f"answer: {short}"] * (episode.answer is not None)


def _facts(episode: Episode) -> list[str]:
    verdict = "not scored" if math.isnan(episode.reward) else f"advantage {episode.advantage:+.2f}"
    terms = episode.terms if len(episode.terms) > 1 else {}
    named = [f"{name} {'–' if math.isnan(v) else format(v, '.3g')}" for name, v in terms.items()]
    reasons = [f"{name}: {' '.join(text.split())}" for name, text in episode.reasons.items()]
    return [verdict, *named] + ["cut off"] * episode.truncated + reasons
