"""Try a prompt on two models side by side."""

from collections.abc import Mapping
from typing import Any

from workbench._base.arguments import as_count
from workbench.chat.interfaces import Sampling
from workbench.chat.policy import ChatPolicy, sampling_with
from workbench.data.prompts import load_prompts
from workbench.envs.chat.env import ChatEnv
from workbench.views.episodes import Episode, flatten, read, scale_for
from workbench.views.interactive import InteractiveView
from workbench.views.page import View, bar, escape, ipywidgets, visible
from workbench.views.tokens import legend, line, spans


def playground(
    base: ChatPolicy,
    trained: ChatPolicy,
    prompt: str | list[dict[str, Any]] | Mapping[str, Any] = "What is 12 + 30?",
    *,
    samples: int = 3,
    temperature: float = 1.0,
    display: bool = True,
) -> View:
    """Type a prompt, and see two models' replies side by side, coloured by log-prob.

    A saved notebook keeps the last replies.

    Args:
        base: The policy before training.
        trained: The policy after it.
        prompt: A string, messages or a data row to start with. What you type replaces the last
            user message, so a system prompt and worked examples stay in place.
        samples: Replies from each model. At temperature 0 there is one.
        temperature: The temperature to start with. The policies keep their own.
        display: If False, only return the view.
    """
    samples = as_count(samples, "samples")
    policies = {"base": base, "trained": trained}
    for name, policy in policies.items():
        if not isinstance(policy, ChatPolicy):
            raise TypeError(
                f"{name} must be a policy such as TransformersWrapper, not {type(policy)}."
            )
    *context, last = load_prompts([prompt])[0]["messages"]

    def answer(text: str, temperature: float) -> View:
        messages = [*context, last | {"content": text}]
        sides = {
            name: _sample(policy, messages, samples, temperature)
            for name, policy in policies.items()
        }
        scale = scale_for("log_prob", [])
        columns, lines = "", [visible(text)]
        for name, episodes in sides.items():
            columns += f'<div class="card"><div class="bar"><b>{name}</b></div>'
            for episode in episodes:
                reply = spans(episode, range(episode.start, len(episode.ids)), "log_prob", scale)
                columns += line("", reply, "cut off" * episode.truncated)
                lines.append(visible(f"  {name}: {''.join(episode.pieces[episode.start :])}"))
            columns += "</div>"
        head = bar(
            f"<b>{escape(text)}</b>", f"temperature {temperature:.3g}", legend("log_prob", scale)
        )
        return View(f'{head}<div class="pair">{columns}</div>', "\n".join(lines))

    def generate(_: Any) -> None:
        button.disabled = True
        try:
            view.redraw(lambda: answer(box.value, slider.value))
        finally:
            button.disabled = False

    widgets = ipywidgets()
    opening = answer(last["content"], temperature)
    box = widgets.Textarea(last["content"], rows=2, layout={"width": "auto", "max_width": "1000px"})
    slider = widgets.FloatSlider(
        temperature,
        max=max(2.0, temperature),
        step=0.05,
        description="Temperature",
        style={"description_width": "100px"},
    )
    button = widgets.Button(description="Generate", button_style="primary")
    button.on_click(generate)
    view = InteractiveView(opening, [box, widgets.HBox([button, slider])])
    if display:
        view.display()
    return view


def _sample(
    policy: ChatPolicy, messages: list[dict[str, Any]], samples: int, temperature: float
) -> list[Episode]:
    text = "\n".join(message["content"] for message in messages)
    row = {"messages": messages} if policy.format.has_template else {"text": text}
    env = ChatEnv([row], group_size=samples if temperature else 1, prompts_per_batch=1)
    with sampling_with(policy, Sampling(temperature, policy.generator)) as sampler:
        # A subclass whose `sample` takes no settings is its own sampler, and may be set to score.
        own, sampler.generate = sampler.generate, True
        try:
            batch = flatten(env.rollout(policy=sampler))
        finally:
            sampler.generate = own
    return read(batch, list(range(len(batch))))
