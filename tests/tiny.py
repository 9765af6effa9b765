"""Tiny random models, for architectures that cannot be downloaded and for tests that must be quick."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 700}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
RECURRENT |= {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
ARCHITECTURES = {
    "llama": SIZES,
    "qwen2": SIZES,
    "qwen3": SIZES | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 700},
    "mistral": SIZES | {"sliding_window": 6},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": SIZES | RECURRENT,
}


def build(folder, architecture="llama", seed=0, sizes=None, **generation):
    """A tiny random model with one token for each byte."""
    vocabulary = {piece: i for i, piece in enumerate(["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    tokens = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        architecture, **{"initializer_range": 0.3} | ARCHITECTURES[architecture] | tokens | (sizes or {})
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)
