"""LoRA adapters that PEFT makes for the tiny models."""

import warnings

import numpy as np

from tests.support.checkpoints import make_tiny
from tests.support.scoring import model_scores

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERY_MODULE = [*ATTENTION, "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]


def save_adapter(name, folder, text=None, seed=0, base=None, sizes=None, **options):
    """With noise for weights. Returns PEFT's scores of the text, if there is one."""
    import peft
    import torch

    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):  # of tied heads, and of GPT-2's layout
        model = peft.get_peft_model(make_tiny(name, **sizes or {}), config)
        torch.manual_seed(seed)
        with torch.no_grad():
            for key, weight in model.named_parameters():
                if "lora_" in key:
                    weight.copy_(0.1 * torch.randn_like(weight))
        model.peft_config["default"].base_model_name_or_path = base and str(base)
        model.save_pretrained(folder)
    return text and model_scores(model, text)


def adapted_scores(llm, text, lora_request):
    (scored,) = llm.score([text], use_tqdm=False, lora_request=lora_request)
    return np.array(scored.logprobs)
