"""One row's tokens with all their views, and the contract that ties them together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from workbench.chat.codec import Span
from workbench.chat.history import ChatHistory, History
from workbench.chat.ragged import column, has, values

VIEWS = ("history", "text", "tokens", "masks", "log_probs", "offsets")
ISSUED = "issued"
"""The key of a private copy of each prompt, by which a later change to one view is noticed."""


class ContractError(ValueError):
    """A policy or a transform broke the rule that ``full`` is ``prompt`` + ``response``."""


@dataclass(frozen=True, eq=False, repr=False)
class Transcript:
    """A stretch of one row, in every view. ``history`` is None for bare text or tokens."""

    history: History | None
    text: str
    tokens: Tensor
    masks: Tensor
    log_probs: Tensor
    offsets: Tensor
    templated: bool = False

    @classmethod
    def of(cls, span: Span, history: History | None, templated: bool = False) -> "Transcript":
        """Tokens that the policy did not sample."""
        tokens = torch.tensor(span.ids, dtype=torch.int64, device="cpu")
        masks = torch.zeros_like(tokens, dtype=torch.bool)
        log_probs = torch.zeros_like(tokens, dtype=torch.float32)
        offsets = tokens.new_tensor(span.ends)
        return cls(history, span.text, tokens, masks, log_probs, offsets, templated)

    def __add__(self, other: "Transcript") -> "Transcript":
        return Transcript(
            None if self.history is None else self.history + (other.history or ()),
            self.text + other.text,
            torch.cat([self.tokens, other.tokens]),
            torch.cat([self.masks, other.masks]),
            torch.cat([self.log_probs, other.log_probs]),
            torch.cat([self.offsets, other.offsets + len(self.text)]),
            self.templated,
        )

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transcript":
        return self

    def __repr__(self) -> str:
        return f"Transcript({len(self)} tokens)"


def write(td: TensorDictBase, part: str, rows: Sequence[Transcript]) -> None:
    """Set ``(view, part)`` for every view."""
    for view in VIEWS:
        cells = [getattr(row, view) for row in rows]
        if view == "history":
            if any(cell is None for cell in cells):
                continue
            if not isinstance(chat := td.get("history", None), ChatHistory):
                parts = {} if chat is None else dict(chat.items())
                td.set("history", ChatHistory(**parts, batch_size=td.batch_size))
        elif part == "prompt" and view != "text":
            # An edit in place must not reach ISSUED.
            copies = {key: cell.clone() for key, cell in {id(c): c for c in cells}.items()}
            cells = [copies[id(cell)] for cell in cells]
        td.set((view, part), column(cells, td.batch_size))


def issue(td: TensorDictBase, prompts: Sequence[Transcript]) -> None:
    """Write the prompts of a step."""
    write(td, "prompt", prompts)
    td.set(ISSUED, column(prompts, td.batch_size))


def issued(td: TensorDictBase) -> list[Transcript]:
    """The prompts of a step, once it is certain that nothing has changed them."""
    prompts = values(td, ISSUED)
    _compare(
        td,
        "prompt",
        prompts,
        "was changed after it was written",
        "Policies and transforms must leave the prompt as it is. To change what the model sees, "
        "change the env's rows, `system` or `user`, or start a new TensorDict from one view.",
    )
    return prompts


def completed(td: TensorDictBase) -> list[Transcript]:
    """Each row's ``full``, once it is certain that the policy kept the contract."""
    prompts = issued(td)
    columns = [_cells(td, (view, "response")) for view in VIEWS]
    fulls = []
    for row, (prompt, *cells) in enumerate(zip(prompts, *columns, strict=True)):
        response = Transcript(*cells)
        for view, cell in zip(VIEWS, cells, strict=True):
            like = getattr(prompt, view)
            if not isinstance(cell, type(like)) or (
                isinstance(like, Tensor)
                and (cell.dtype != like.dtype or cell.shape != response.tokens.shape[:1])
            ):
                want = f"a {type(like).__name__}"
                if isinstance(like, Tensor):
                    want = f"a 1-D {like.dtype} tensor with one value for each response token"
                raise ContractError(
                    f"{(view, 'response')} must hold {want}, but row {row} has {cell!r:.80}. {_FIX}"
                )
        fulls.append(prompt + response)
    _compare(td, "full", fulls, "is not prompt + response", _FIX)
    return fulls


def check_sums(td: TensorDictBase) -> None:
    """Raise if messages or text were edited after the ids that stand for them were recorded."""
    kinds: dict[str, Any] = {"history": History, "text": str}
    for view, kind in kinds.items():
        keys = [(view, part) for part in ("prompt", "response", "full")]
        if not all(has(td, key) for key in keys):
            continue
        for row, cells in enumerate(zip(*(values(td, key) for key in keys), strict=True)):
            prompt, response, full = map(kind, cells)
            if prompt + response != full:
                raise ContractError(
                    f"{keys[2]} is not prompt + response, in row {row}, so the recorded ids are of "
                    "something else. To score an edit, put it in a new TensorDict."
                )


_FIX = (
    "A policy writes 'response' and 'full' = 'prompt' + 'response' for each of "
    f"{', '.join(VIEWS)}. Subclass ChatPolicy and write `sample`, and that is done for you."
)


def _cells(td: TensorDictBase, key: tuple[str, str]) -> list[Any]:
    if not has(td, key):
        raise ContractError(f"The policy left {key} unset. {_FIX}")
    return values(td, key)


def _compare(td: TensorDictBase, part: str, rows: list[Transcript], fault: str, fix: str) -> None:
    for view in VIEWS:
        if view == "history" and rows[0].history is None:
            continue
        for index, (cell, row) in enumerate(zip(_cells(td, (view, part)), rows, strict=True)):
            want = getattr(row, view)
            if not (type(cell) is type(want) and _same(cell, want)):
                raise ContractError(f"{(view, part)} {fault}, in row {index}. {fix}")


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor):
        return a == b
    return torch.equal(a, b) or (a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num()))
