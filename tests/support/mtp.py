"""Tiny checkpoints with a multi-token-prediction layer, and transformers' own run of it."""

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import make_tiny
from tests.support.tiny_configs import TINY

# From the names in `MtpModel` to the published ones.
_QWEN = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}
_GLM = {"post_norm": "shared_head.norm", "mtp_block.": ""}


def save_with_mtp(name, folder, **sizes):
    """Returns a function from some ids and a draft after them to each guess's probability."""
    if "qwen" in name:  # as published, it ends with attention, whose norms `MtpModel` copies
        text = TINY[name].get("text_config")
        sizes = (
            {"text_config": text | {"num_hidden_layers": 2}} if text else {"num_hidden_layers": 2}
        )
        sizes |= {"mlp_only_layers": []}
    model = make_tiny(name, **sizes).eval()
    model.save_pretrained(folder)
    config = model.config.get_text_config()
    prefix = "mtp." if "qwen" in name else f"model.layers.{config.num_hidden_layers}."
    config.num_mtp_layers = 1
    config.mtp_layer_types, config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    mtp, tensors = MtpModel(model, 1).eval(), load_file(folder / "model.safetensors")
    for key, weight in mtp.layers[0].state_dict().items():
        weight.copy_(
            (key.endswith("norm.weight") and "qwen" not in name) + 0.12 * torch.randn_like(weight)
        )
        for old, new in (_QWEN if "qwen" in name else _GLM).items():
            key = new + key.removeprefix(old) if key.startswith(old) else key
        tensors[prefix + key] = weight
    save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def probabilities(token_ids, draft_ids):
        hidden = model.get_decoder()(torch.tensor([token_ids[:-1]])).last_hidden_state
        next_ids, found = token_ids[1:], []
        for draft_id in draft_ids:
            positions = torch.arange(1, len(next_ids) + 1)[None]
            last = mtp.forward_layer(0, hidden, positions, None, torch.tensor([next_ids]))[:, -1:]
            found.append(mtp.shared_head(last).softmax(-1)[0, 0, draft_id].item())
            hidden, next_ids = torch.cat([hidden, last], 1), [*next_ids, draft_id]
        return found

    return probabilities
