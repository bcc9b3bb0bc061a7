"""Preference pairs and SFT's conversations as episodes, so that the token view can show them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDict

from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Scorer, Trainable
from workbench.chat.ragged import column
from workbench.objectives.preference import encode_pairs
from workbench.objectives.sft import SFTLoss


class _Encoder:
    """All that encoding a row asks of a policy."""

    context_length = None

    def __init__(self, format: ChatFormat) -> None:
        self.format = format


def is_pair(row: Any) -> bool:
    return isinstance(row, Mapping) and any("chosen" in str(key) for key in row)


def as_episodes(rows: Sequence[Any], format: ChatFormat, scorer: Scorer | None) -> TensorDict:
    """A group for each row, with the very tokens that are trained. ``scorer`` gives log-probs."""
    encoder, paired = cast(Trainable, _Encoder(format)), is_pair(rows[0])
    encode: Any = partial(encode_pairs, encoder) if paired else SFTLoss(encoder).encode_each
    encoded = encode(rows)
    tokens = [row for each in encoded for row in each.tokens]
    masks = [mask for each in encoded for mask in each.masks]
    spans = [format.codec.decode(row.tolist()) for row in tokens]
    batch = TensorDict(batch_size=[size := len(tokens)])
    batch["group"] = torch.tensor([i for i, each in enumerate(encoded) for _ in each.tokens])
    batch["turns"] = torch.ones(size, dtype=torch.long)
    batch["reward"] = torch.full([size], torch.nan)
    batch["pair_side"] = column(["chosen", "rejected"] * len(rows) if paired else ["reply"] * size)
    batch["tokens", "full"], batch["masks", "full"] = column(tokens), column(masks)
    batch["text", "full"] = column(span.text for span in spans)
    batch["offsets", "full"] = column(torch.tensor(span.ends) for span in spans)
    if scorer is not None:
        with torch.no_grad():
            scores = scorer.log_probs(tokens, masks, temperature=1.0)
        batch["log_probs", "full"] = column(row.cpu() for row in scores)
    return batch
