"""The plain batched path, for models with recurrent or sliding-window layers, which cannot be packed."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class PaddedDecoder:
    """The same interface as `PackedDecoder`, on left-padded rows and the model's own cache."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # transformers renamed this argument, and the output of the same name, within version 5.
        self._cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"

    def start(self, prompts: Sequence[list[int]], rows: int, steps: int) -> Tensor:
        width = max(map(len, prompts))
        self.cache: Any = None
        self.mask_bt = self._tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        return self._forward(self._tensor([[0] * (width - len(p)) + p for p in prompts]))

    def step(self, rows: Sequence[int], tokens: list[int]) -> Tensor:
        if list(rows) != list(range(len(self.mask_bt))):
            self.cache.reorder_cache(row_b := self._tensor(list(rows)))
            self.mask_bt = self.mask_bt[row_b]
        self.mask_bt = F.pad(self.mask_bt, (0, 1), value=1)
        return self._forward(self._tensor(tokens)[:, None])

    def finish(self) -> None:
        self.cache = None

    def forget(self) -> None:
        """Nothing outlasts a batch here."""

    def _forward(self, tokens_bt: Tensor) -> Tensor:
        positions_bt = (self.mask_bt.cumsum(1) - 1).clamp(min=0)[:, -tokens_bt.shape[1] :]
        output = self.model(
            tokens_bt,
            attention_mask=self.mask_bt,
            position_ids=positions_bt,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self.cache},
        )
        self.cache = output[self._cache_name]
        return output.logits[:, -1]

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)
