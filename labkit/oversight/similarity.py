"""R-Zero's repetition penalty: how much of a batch is in the same cluster of like questions."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from scipy.cluster.hierarchy import fcluster, linkage


def bleu(candidate: Sequence[str], reference: Sequence[str]) -> float:
    """Sentence BLEU-4. An order with no match counts a tenth of one, unless no word matches at all."""
    logs = []
    for size in range(1, 5):
        own, other = (
            Counter(tuple(words[n : n + size]) for n in range(len(words) - size + 1))
            for words in (candidate, reference)
        )
        matches = (own & other).total()
        if size == 1 and not matches:
            return 0.0
        logs.append(math.log((matches or 0.1) / max(1, own.total())))
    return math.exp(min(0, 1 - len(reference) / len(candidate)) + sum(logs) / 4)


def cluster_shares(texts: Sequence[str]) -> list[float]:
    """Clusters merge while the mean of 1 − BLEU between them, taken both ways, is at most a half."""
    if len(texts) < 2:
        return [1.0] * len(texts)
    words = [re.findall(r"\w+|\S", text.casefold()) for text in texts]
    apart = [0 if a == b else 1 - (bleu(a, b) + bleu(b, a)) / 2 for a, b in combinations(words, 2)]
    clusters = fcluster(linkage(apart, "average"), 0.5, "distance").tolist()
    sizes = Counter(clusters)
    return [sizes[cluster] / len(texts) for cluster in clusters]
