"""Real models' names, and tiny random ones with awkward sizes."""

import json
import shutil
from pathlib import Path

from tokenmill.checkpoints.locate import locate
from tokenmill.config import ModelConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SHARED = Path(__file__).parents[3] / "shared"
VOCAB_SIZE = 211

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 75,
    "intermediate_size": 133,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "max_position_embeddings": 700,
}
_GPT2 = {"model_type": "gpt2", "n_embd": 69, "n_layer": 2, "n_head": 3, "n_positions": 700}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "llama": _LLAMA,
    "llama-biased-tied": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1},
    "llama-wide-heads": _LLAMA | {"num_key_value_heads": 5, "head_dim": 80, "hidden_act": "relu"},
    "llama3-rope": _LLAMA | {"rope_parameters": _LLAMA3_ROPE},
    "linear-rope": _LLAMA
    | {"rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.5}},
    "gpt2": _GPT2,
    "gpt2-rescaled": _GPT2
    | {"n_inner": 90, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
}


def make_tiny(name):
    """Its weights are whole bfloat16 values, so every dtype holds nearly the same model."""
    import torch
    import transformers

    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**TINY[name], **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            is_norm = weight.ndim == 1 and key.endswith("weight")
            weight.copy_((is_norm + 0.12 * torch.randn_like(weight)).bfloat16())
    return model


def save_tiny(name, folder, dtype="bfloat16", **options):
    import torch

    make_tiny(name).to(getattr(torch, dtype)).save_pretrained(folder, **options)
    return folder


def real_folder(name):
    return locate(ModelConfig(model=name), vet=lambda checkpoint: None).folder


def copy_with(source, target, file="config.json", **changes):
    """Copies a checkpoint, and changes some keys of one of its JSON files."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    path = target / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return target
