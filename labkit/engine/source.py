"""Which weights an engine loads, and the name by which the cache knows them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from labkit.engine.requests import digest
from labkit.paths import StrPath

# These change what a model says; vLLM's other options change only how fast.
_VLLM_WEIGHTS = ("quantization", "quantization_config", "kv_cache_dtype", "revision", "hf_overrides")


@dataclass(frozen=True)
class Source:
    model: str
    adapter: str | None
    options: dict[str, Any]
    base_identity: str
    identity: str  # with the adapter
    int8: bool = False

    @classmethod
    def of(
        cls,
        model: StrPath,
        adapter: StrPath | None,
        options: Mapping[str, Any],
        vllm_options: Mapping[str, Any],
        *,
        served: bool,
        int8: bool = False,
    ) -> Self:
        folder = Path(model).expanduser()
        local = not served and folder.is_dir()
        if local and (folder / "adapter_config.json").exists():
            raise ValueError(
                f"{model} holds an adapter. Name its base model, and pass the folder as adapter=."
            )
        # A hub model is known by its name. A folder is known by its contents, which training may change.
        base = identify_folder(folder) if local else str(model)
        if altered := {name: vllm_options[name] for name in _VLLM_WEIGHTS if vllm_options.get(name)}:
            base = digest(base, altered)
        if int8:
            base = digest(base, "int8")
        name = str(folder if local else model)
        if not adapter:
            return cls(name, None, dict(options), base, base, int8)
        adapter = Path(adapter).expanduser().resolve()
        if not all((adapter / f).is_file() for f in ("adapter_config.json", "adapter_model.safetensors")):
            raise ValueError(f"{adapter} must hold adapter_config.json and adapter_model.safetensors.")
        return cls(name, str(adapter), dict(options), base, digest(base, identify_folder(adapter)))


def identify_folder(folder: Path) -> str:
    hashes = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
            with path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)
