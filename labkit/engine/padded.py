"""The plain batched path, for models with recurrent or sliding-window layers, which cannot be packed."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor


class PaddedDecoder:
    """The same interface as `PackedDecoder`, on left-padded rows and the model's own cache."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # transformers renamed this argument, and the output of the same name, within version 5.
        self._cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"

    def start(self, prompts: Sequence[list[int]], steps: int) -> Tensor:
        width = max(map(len, prompts))
        self.cache = None
        self.running = list(range(len(prompts)))
        self.mask_bt = self._tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        return self._forward(self._tensor([[0] * (width - len(p)) + p for p in prompts]))

    def step(self, rows: Sequence[int], tokens: list[int]) -> Tensor:
        # Finished rows stay in the batch, because not every kind of cache can drop a row.
        self.running = [self.running[row] for row in rows]
        tokens_b1 = torch.zeros_like(self.mask_bt[:, :1])
        tokens_b1[self.running, 0] = self._tensor(tokens)
        self.mask_bt = torch.cat([self.mask_bt, torch.ones_like(tokens_b1)], 1)
        return self._forward(tokens_b1)

    def finish(self) -> None:
        self.cache = None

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
        return output.logits[self.running, -1]

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)
