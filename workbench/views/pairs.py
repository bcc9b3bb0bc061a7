"""Preference pairs as episodes, so that the token view can show them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from tensordict import TensorDict

from workbench.chat.format import ChatFormat
from workbench.chat.interfaces import Scorer, Trainable
from workbench.chat.ragged import column
from workbench.objectives.preference import encode_pairs


class _Encoder:
    """All that encoding a pair asks of a policy."""

    context_length = None

    def __init__(self, format: ChatFormat) -> None:
        self.format = format


def as_episodes(pairs: Sequence[Any], format: ChatFormat, scorer: Scorer | None) -> TensorDict:
    """A group for each pair, with the very tokens that DPO trains. ``scorer`` gives log-probs."""
    encoded = encode_pairs(cast(Trainable, _Encoder(format)), pairs)
    tokens = [row for pair in encoded for row in pair.tokens]
    masks = [mask for pair in encoded for mask in pair.masks]
    spans = [format.codec.decode(row.tolist()) for row in tokens]
    batch = TensorDict(batch_size=[size := len(tokens)])
    batch["group"], batch["turns"] = torch.arange(size) // 2, torch.ones(size, dtype=torch.long)
    batch["reward"] = torch.full([size], torch.nan)
    batch["pair_side"] = column(["chosen", "rejected"] * len(encoded))
    batch["tokens", "full"], batch["masks", "full"] = column(tokens), column(masks)
    batch["text", "full"] = column(span.text for span in spans)
    batch["offsets", "full"] = column(torch.tensor(span.ends) for span in spans)
    if scorer is not None:
        with torch.no_grad():
            scores = scorer.log_probs(tokens, masks, temperature=1.0)
        batch["log_probs", "full"] = column(row.cpu() for row in scores)
    return batch
