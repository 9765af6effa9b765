"""Time labkit against the plain way of doing the same work, side by side, with cold caches."""

import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from labkit.lab.bench.subject import Subject
from labkit.lab.bench.workloads import WORKLOADS


def measure(model: str, names: Sequence[str] = (), *, device: str | None = None) -> Iterator[dict[str, Any]]:
    """A row for each workload, in seconds. A ratio above 1 is in labkit's favour."""
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"There is no benchmark {unknown[0]!r}. There are: {', '.join(WORKLOADS)}.")
    available = [name for name in WORKLOADS if not name.endswith("_vllm") or find_spec("vllm")]
    if set(names) - set(available):
        raise ValueError("That benchmark needs vLLM, which is not installed.")
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(model, device, folder)
        for name in names or available:
            ours, baseline, note = WORKLOADS[name](subject)
            yield {"name": name, "ours": ours, "baseline": baseline, "ratio": baseline / ours, "note": note}
