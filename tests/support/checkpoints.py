"""Real models' names, and tiny random ones with awkward sizes."""

import copy
import json
import shutil

from tests.support.original_layouts import LAYOUTS
from tests.support.tiny_configs import TINY, VOCAB_SIZE
from tokenmill.checkpoints.locate import locate
from tokenmill.core.config import ModelConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def auto_class(config):
    """Some wrappers are listed only among the models that take images."""
    import transformers

    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return getattr(
        transformers, "AutoModelFor" + ("CausalLM" if is_causal_lm else "ImageTextToText")
    )


def make_tiny(name, **changes):
    """Its weights are whole bfloat16 values, so every dtype holds nearly the same model."""
    import torch
    import transformers

    if name in LAYOUTS:
        return make_tiny(LAYOUTS[name].equivalent, **LAYOUTS[name].changes | changes)
    ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(ids | TINY[name] | changes))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, experts_implementation="eager")
    biases = [item for item in model.named_buffers() if item[0].endswith(("_bias", "_scalar"))]
    with torch.no_grad():
        for key, weight in [*model.named_parameters(), *biases]:
            is_factor = weight.ndim == 1 and key.endswith(("weight", "scale", "_scalar"))
            is_factor &= not name.startswith(("gemma2", "gemma3"))  # which add the 1 themselves
            if name.startswith(("qwen3_5", "qwen3_next")):  # so does Qwen, but in the delta net
                is_factor = key.endswith("linear_attn.norm.weight")
            if key.endswith("A_log"):  # from heads that recall hundreds of tokens to a few
                weight.copy_(torch.linspace(-5, 0, len(weight)).bfloat16())
                continue
            if name.startswith("gemma4") and key.endswith("k_norm.weight"):
                is_factor = 0.4  # nothing else scales its scores
            if weight.ndim == 3 and ".conv" in key:
                weight.copy_((0.5 * torch.randn_like(weight)).bfloat16())
                continue
            weight.copy_((is_factor + 0.12 * torch.randn_like(weight)).bfloat16())
    return model


def save_tiny(name, folder, dtype="bfloat16", **options):
    import torch

    model = make_tiny(name).to(getattr(torch, dtype))
    if name in LAYOUTS:
        return LAYOUTS[name].save(model, folder)
    model.save_pretrained(folder, **options)
    return folder


def real_folder(name):
    return locate(ModelConfig(model=name), vet=lambda checkpoint: None).folder


def save_babbler(folder):
    """For `load_format="dummy"`: a real tokenizer and chat template, over a model of no cost."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real_folder(SMOLLM) / name, folder / name)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = json.loads((folder / "config.json").read_text()) | sizes | heads
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def copy_with(source, target, file="config.json", **changes):
    """Copies a checkpoint, and changes some keys of one of its JSON files."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    path = target / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return target
