"""Recompute, with gradients, the logits from which tokens were sampled.

Turns are merged into a tree of tokens, so a prompt that a group shares, or a history that later turns
repeat, is computed once. Each token is scored in the very context that the sampler saw: where re-encoding
a reply gave the next prompt other tokens, the tree simply branches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.engine.networks import is_packed
from labkit.engine.packed import shared_length
from labkit.engine.sampling import sampling_scores


@dataclass(frozen=True)
class Decision:
    """One sampled token, after `depth` tokens of its turn's context."""

    depth: int
    token: int
    temperature: float
    allowed: list[int] | None
    sampler_logprob: float
    advantage: float


@dataclass(frozen=True)
class Turn:
    context: list[int]  # the prompt, and the reply up to its last decision
    decisions: list[Decision]


def split_into_chunks(network: Any, turns: Sequence[Turn], budget: int) -> Iterator[list[Turn]]:
    """Chunks of about `budget` tokens. One runs over rather than recompute a long shared prefix."""
    packed = is_packed(network)
    chunk: list[Turn] = []
    size = 0
    for turn in sorted(turns, key=lambda turn: turn.context):
        shared = shared_length(chunk[-1].context, turn.context) if chunk and packed else 0
        size += len(turn.context) - shared
        if chunk and size > budget + 2 * shared:
            yield chunk
            chunk, size = [], len(turn.context)
        chunk.append(turn)
    if chunk:
        yield chunk


class Chunk:
    """Sorted turns as one forward pass. The axis n runs over their decisions."""

    def __init__(self, network: Any, turns: Sequence[Turn]) -> None:
        self.network, self.device = network, network.device
        self.decisions = [decision for turn in turns for decision in turn.decisions]
        self.inputs, places = self._tree(turns) if is_packed(network) else self._rows(turns)
        self.row_n, position_n = self.tensor(places).T
        self.inputs["logits_to_keep"], self.kept_n = position_n.unique(return_inverse=True)

    def logits(self, weights: dict[str, Tensor] | None = None) -> Tensor:
        """With the network's own weights, or with some replaced by these."""
        output = torch.func.functional_call(
            self.network, weights or {}, (), self.inputs | {"use_cache": False}
        )
        return output.logits[self.row_n, self.kept_n].float()

    def logprobs(self, logits_nv: Tensor, *, as_sampled: bool = True) -> Tensor:
        """Of the sampled tokens: under their temperature and choices, or else the model's own."""
        if as_sampled:
            temperatures, allowed = zip(*((d.temperature, d.allowed) for d in self.decisions), strict=True)
            logits_nv = sampling_scores(logits_nv, temperatures, allowed)
        return -F.cross_entropy(logits_nv, self.tensor([d.token for d in self.decisions]), reduction="none")

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def _tree(self, turns: Sequence[Turn]) -> tuple[dict[str, Any], list[tuple[int, int]]]:
        """Nodes are in depth-first order, so a node's descendants are the nodes from it up to its `end`."""
        tokens: list[int] = []
        depths: list[int] = []
        ends: dict[int, int] = {}
        path: list[int] = []
        places = []
        for turn in turns:
            shared = shared_length([tokens[node] for node in path], turn.context)
            path[shared:] = range(len(tokens), len(tokens) + len(turn.context) - shared)
            tokens += turn.context[shared:]
            depths += range(shared, len(turn.context))
            ends.update(dict.fromkeys(path, len(tokens)))
            places += [(0, path[decision.depth - 1]) for decision in turn.decisions]
        node_t = torch.arange(len(tokens), device=self.device)
        sees_tt = (node_t <= node_t[:, None]) & (node_t[:, None] < self.tensor(list(ends.values())))
        mask_tt = torch.where(sees_tt, 0.0, -torch.inf).to(self.network.dtype)

        def attend(_layer: int, query_htd: Tensor, new_2gtd: Tensor, scale: float) -> Tensor:
            # Repeating the key heads keeps CUDA on its memory-efficient kernel.
            keys, values = new_2gtd.repeat_interleave(len(query_htd) // new_2gtd.shape[1], 1)[:, None]
            mixed = F.scaled_dot_product_attention(query_htd[None], keys, values, mask_tt, scale=scale)
            return mixed[0].transpose(0, 1)

        return {
            "input_ids": self.tensor([tokens]),
            "position_ids": self.tensor([depths]),
            "attend": attend,
        }, places

    def _rows(self, turns: Sequence[Turn]) -> tuple[dict[str, Any], list[tuple[int, int]]]:
        """Padding comes last, where no real token of a causal model can see it."""
        width = max(len(turn.context) for turn in turns)
        rows = [turn.context + [0] * (width - len(turn.context)) for turn in turns]
        places = [(row, d.depth - 1) for row, turn in enumerate(turns) for d in turn.decisions]
        return {"input_ids": self.tensor(rows)}, places
