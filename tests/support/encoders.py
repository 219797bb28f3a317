"""Real embedders' names, and tiny random ones with awkward sizes."""

import json
import string

import numpy as np

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_PIECES = [*string.ascii_lowercase, *string.digits, *string.punctuation]
SPELLINGS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "yes", "no", *_PIECES]
SPELLINGS += [f"##{piece}" for piece in _PIECES]
TEXTS = ["", "a", "The quick [PAD] brown fox.", "Longer than any window here, by 1234 tokens! " * 3]

_BERT = {
    "hidden_size": 66,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 160,
}
_DECODER = _BERT | {"num_key_value_heads": 1, "head_dim": 20}
ENCODERS = {
    "bert": _BERT,
    "distilbert": {"dim": 66, "hidden_dim": 101, "n_layers": 2, "n_heads": 3},
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-2},
    "mpnet": _BERT,
    "modernbert": _BERT | {"local_attention": 14, "classifier_pooling": "mean"},
    "nomic_bert": _BERT,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 9},
    "gemma3_text": _DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 14}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}


def save_encoder(name, folder, kind="AutoModel", **changes):
    """Returns transformers' model."""
    import torch
    import transformers

    ids = {"vocab_size": len(SPELLINGS), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    ids |= {"cls_token_id": 0, "sep_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **ids | ENCODERS[name] | changes)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            is_norm = weight.ndim == 1 and key.endswith("weight") and "gemma" not in name
            weight.copy_((is_norm + 0.12 * torch.randn_like(weight)).bfloat16())
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(SPELLINGS) + "\n")
    return model


def save_modules(folder, *modules, **files):
    """Each module is its class's name, its config, and maybe its tensors."""
    from safetensors.numpy import save_file

    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config, *tensors in modules:
        path = folder / f"{len(listed)}_{kind}"
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(config))
        for each in tensors:
            save_file(each, path / "model.safetensors")
        listed.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
    for name, content in {"modules": listed, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def tokenize(*texts, **options):
    """By transformers, as the inputs of its models."""
    import transformers

    vocabulary = {text: id for id, text in enumerate(SPELLINGS)}
    return transformers.BertTokenizer(vocabulary)(
        *([text] for text in texts), return_tensors="pt", **options
    )


def run_oracle(model, *texts, **options):
    """The logits of one input, or else its hidden states."""
    import torch

    inputs = tokenize(*texts, **options)
    if getattr(model.config, "type_vocab_size", 0) < 2:
        del inputs["token_type_ids"]
    with torch.no_grad():
        return np.array(model(**inputs)[0][0].numpy())
