"""``workbench data``, ``workbench check`` and ``workbench eval``."""

import json
import os
import statistics
from typing import Any, Literal

from tyro.conf import Positional

import workbench as wb
from workbench.cli.options import DEFAULT_MODEL, Columns, Hardware, append_rewards, at_least


def data(
    data: Positional[str],
    model: str | None = None,
    system: str | None = None,
    columns: Columns = Columns(),
) -> None:
    """Print a file's rows as they were understood, one JSON object a line.

    Args:
        data: A file of prompts, or a hub data set.
        model: Show instead the first prompt as this model will see it, the columns that are used,
            and the prompts' lengths. Only the tokenizer is loaded.
        system: With --model, the system message for rows that have none.
    """
    if system is not None and model is None:
        raise ValueError("--system is shown only in a model's prompt. Add --model ID.")
    rows = columns.load(data)
    if model is not None:
        return _preview(rows, model, system)
    for row in rows:
        print(json.dumps(row, default=str))


def _preview(rows: list[Any], model: str, system: str | None) -> None:
    from transformers import AutoTokenizer

    from workbench.chat.ragged import values
    from workbench.tasks.correct import warn_of_unpayable_rows

    try:
        format = wb.ChatFormat(AutoTokenizer.from_pretrained(os.path.expanduser(model)))
    except (OSError, ValueError) as error:
        raise ValueError(f"--model {model} has no tokenizer to load: {error!s:.200}") from None
    warn_of_unpayable_rows(rows)
    used = dict.fromkeys(name for row in rows for name in row.used)
    unused = [name for name in list(rows[0])[2:] if name not in used and name != "prefill"]
    for row in rows:
        if not format.has_template and len(row["messages"]) == 1:  # As a base model is trained.
            row["text"] = row.pop("messages")[0]["content"]
    lengths: list[int] = []
    for start in range(0, len(rows), 256):
        batch = rows[start : start + 256]
        env = wb.ChatEnv(batch, 1, len(batch), shuffle=False, system=system)
        env.bind(format)
        prompts = env.reset()
        if not lengths:
            first = values(prompts, ("text", "prompt"))[0]
            print(f"The first prompt, between the lines\n---\n{first}\n---")
        lengths += map(len, values(prompts, ("tokens", "prompt")))
    print(f"Its answer      {rows[0]['answer']!r}")
    print(f"Columns used    {', '.join(used)}\nColumns unused  {', '.join(unused) or 'none'}")
    print(
        f"{len(rows):,} prompts of {min(lengths)} to {max(lengths)} tokens, with a median of "
        f"{statistics.median_low(lengths)}"
    )


def check(
    model: Positional[str],
    inline_tools: bool = False,
    hardware: Hardware = Hardware(),
    lora: int | None = None,
) -> int:
    """Check that a model and its template can be trained correctly, and in how much memory.

    It exits with 1 if training would be wrong.

    Args:
        model: A hub id or a folder.
        inline_tools: Write tool calls into the messages' text, for a template that has none.
        lora: Plan for adapters of this rank instead of all weights.
    """
    report = wb.check(hardware.load(model, inline_tools=inline_tools, lora=lora))
    print(report)
    return 0 if report.ok else 1


def evaluate(
    data: Positional[str],
    model: str = DEFAULT_MODEL,
    baseline: str | None = None,
    reward: str = "answer",
    samples: int = 1,
    temperature: float | None = None,
    max_new_tokens: int = 256,
    system: str | None = None,
    input_mode: Literal["history", "text"] | None = None,
    train: str | None = None,
    seed: int = 0,
    columns: Columns = Columns(),
    hardware: Hardware = Hardware(),
    examples: str | None = None,
) -> None:
    """Measure a model's accuracy and pass@k, and compare it with another on the same prompts.

    Args:
        data: The held-out prompts.
        model: A hub id or a folder.
        baseline: A second model, for a paired comparison.
        reward: 'answer', or FILE.py:FUNCTION. A reply is right if it earns 1 or more.
        samples: Replies to each prompt.
        temperature: By default 0 for one sample, and 1 for more.
        max_new_tokens: The most tokens in a reply.
        system: The system message for rows that have none.
        input_mode: 'text' gives the prompts to a base model as they are, with no chat template.
        train: The training prompts, to warn of any that are also in DATA.
        seed: Seeds the sampling.
        examples: Solved rows that open every conversation, as in `workbench train`.
    """
    at_least(1, samples=samples, max_new_tokens=max_new_tokens)
    if examples is not None and input_mode == "text":
        raise ValueError("--examples are chat turns. Leave them out with plain text.")
    rows = columns.load(data, reward, examples=examples, held_out=True)
    env = wb.ChatEnv(columns.load(train, examples=examples) if train else rows, system=system)
    rewarded = append_rewards(env, reward)
    names = [model, baseline] if baseline else [model]
    options = {"max_new_tokens": max_new_tokens, "input_mode": input_mode}
    policies = [hardware.load(name, **options) for name in names]
    held_out, results = rows if train else None, []
    for name, policy in zip(names, policies, strict=True):
        result = wb.evaluate(
            policy, rewarded, held_out, samples=samples, temperature=temperature, seed=seed
        )
        print(f"{name}\n  {result}")
        for k in sorted({samples, *(2**i for i in range(samples.bit_length()))} - {1}):
            print(f"  pass@{k} {result.pass_at(k)}")
        results.append(result)
    if baseline:
        print(f"Difference {results[0].compare(results[1])}")
