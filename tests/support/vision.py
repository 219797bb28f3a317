"""Tiny random models that read images, pictures for them, and transformers as their oracle."""

import base64
import copy
import importlib
import io
import sys
from typing import NamedTuple

import numpy as np
import PIL.Image

from tests.support.scoring import model_scores
from tokenmill import SamplingParams

VOCAB_SIZE = 320
_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
}
_BLOCKS = {"hidden_size": 40, "intermediate_size": 56, "patch_size": 4}
_SIGLIP = _BLOCKS | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _BLOCKS | {"depth": 3, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 25}
_MROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 2, 2]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_WINDOWS = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 12}
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for p in message.content %}{{ IMAGE if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}<end>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


class Tiny(NamedTuple):
    config: dict
    tokens: dict  # by their names in config.json or in the tokenizer
    image_processor: str
    settings: dict
    processor: str
    marker: str  # what its template writes


def _qwen(model_type, text, **vision):
    return Tiny(
        {"model_type": model_type, "text_config": _TEXT | text, "vision_config": _QWEN | vision},
        {
            "image": "<|image_pad|>",
            "vision_start": "<|vision_start|>",
            "vision_end": "<|vision_end|>",
        },
        "Qwen2VL",
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3000}},
        "Qwen3VL",
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


def _gemma4(text, **vision):
    heads = {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256}
    own = {"global_head_dim": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
    return Tiny(
        {
            "model_type": "gemma4",
            "text_config": _TEXT | _WINDOWS | own | text,
            "vision_config": _SIGLIP | heads | vision,
        },
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
        | {key: f"<{key}>" for key in ("audio", "boa", "eoa")},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        "Gemma4",
        "<|image|>",
    )


_CELLS = {f"cell_{y}_{x}": f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)}
TINY = {
    "idefics3": Tiny(
        {
            "model_type": "idefics3",
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP | {"image_size": 16},
        },
        {"image": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"} | _CELLS,
        "Idefics3",
        {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        "Idefics3",
        "<image>",
    ),
    "gemma3": Tiny(
        {
            "model_type": "gemma3",
            "text_config": _TEXT | _WINDOWS | {"query_pre_attn_scalar": 16},
            "vision_config": _SIGLIP | {"image_size": 40, "vision_use_head": False},
            "mm_tokens_per_image": 25,
        },
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "Gemma3",
        {"size": {"height": 40, "width": 40}},
        "Gemma3",
        "<start_of_image>",
    ),
    "qwen3_vl": _qwen("qwen3_vl", {"rope_parameters": _MROPE}, deepstack_visual_indexes=[0, 1, 2]),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe", {"rope_parameters": _MROPE} | _EXPERTS, deepstack_visual_indexes=[1]
    ),
    "qwen3_5": _qwen(
        "qwen3_5",
        {
            "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
            "layer_types": ["full_attention", "linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "mistral3": Tiny(
        {
            "model_type": "mistral3",
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _SIGLIP | {"model_type": "pixtral", "hidden_act": "silu"},
        },
        {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        "Pixtral",
        {"size": {"longest_edge": 56}, "patch_size": 4},
        "Pixtral",
        "[IMG]",
    ),
    "gemma4": _gemma4(
        {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        standardize=True,
    ),
    "gemma4_small": _gemma4({"hidden_size_per_layer_input": 8}, use_clipped_linears=True),
}


def save_tiny_vlm(name, folder):
    import torch
    import transformers

    tiny = TINY[name]
    tokenizer = _make_tokenizer(tiny)
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(t) for key, t in tiny.tokens.items()}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.config))
    for key in (key for key in ids if hasattr(config, key)):
        setattr(config, key, ids[key])
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            is_norm = weight.ndim == 1 and key.endswith(("weight", "scale", "scalar"))
            centre = {"_min": -1.5, "_max": 1.5}.get(key[-4:], float(is_norm))
            weight.copy_((centre + 0.12 * torch.randn_like(weight)).bfloat16())
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _image_processor(tiny).save_pretrained(folder)
    return folder


def _make_tokenizer(tiny):
    import tokenizers
    import transformers

    letters = ["<pad>", "ĊĊ", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {letter: id for id, letter in enumerate(letters)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<turn>", "<end>"])
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<end>",
        extra_special_tokens={f"{key}_token": token for key, token in tiny.tokens.items()},
        chat_template=_TEMPLATE.replace("IMAGE", repr(tiny.marker)),
    )


def _image_processor(tiny):
    import transformers

    return getattr(transformers, f"{tiny.image_processor}ImageProcessorPil")(**tiny.settings)


def oracle_processor(name, folder):
    import transformers

    # By its own module, since the package hides some for want of torchvision.
    family = TINY[name].processor.lower().replace("vl", "_vl")
    if family == "pixtral":
        with_pillow = importlib.import_module(
            "transformers.models.pixtral.image_processing_pil_pixtral"
        )
        sys.modules.setdefault(with_pillow.__name__.replace("_pil", ""), with_pillow)
    module = importlib.import_module(f"transformers.models.{family}.processing_{family}")

    class ForImages(getattr(module, f"{TINY[name].processor}Processor")):
        def check_argument_for_proper_class(self, name, argument):
            """Those for video and audio need torchvision, and are left out."""

    tiny, tokenizer = TINY[name], transformers.AutoTokenizer.from_pretrained(folder)
    others = {
        "Idefics3": {"image_seq_len": 4},
        "Gemma3": {"image_seq_length": 25},
        "Pixtral": {"patch_size": 4, "spatial_merge_size": 2},
        "Gemma4": {"feature_extractor": None, "video_processor": None},
    }.get(tiny.processor, {})
    return ForImages(image_processor=_image_processor(tiny), tokenizer=tokenizer, **others)


def oracle_chat_scores(processor, folder, messages):
    """The ids of a chat in transformers' form, and their logprobs."""
    import torch
    import transformers

    text = processor.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    parts = [p for m in messages if not isinstance(m["content"], str) for p in m["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    inputs = dict(processor(text=[text], images=[images], return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    token_ids = inputs.pop("input_ids")[0].tolist()
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    return token_ids, model_scores(oracle, token_ids, **inputs)


def our_chat_scores(llm, messages):
    (output,) = llm.chat(messages, SamplingParams(max_tokens=0, prompt_logprobs=0))
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return output.prompt_token_ids, np.array([logprobs[id].logprob for id, logprobs in pairs])


def noise(width, height, seed=0):
    """Coarse, so that resizing leaves some of it."""
    colours = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return PIL.Image.fromarray(colours).resize((width, height))


def photo():
    """A portrait of Grace Hopper in uniform, which comes with matplotlib."""
    from matplotlib import cbook

    return PIL.Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).copy()


def to_file(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(content):
    content = content if isinstance(content, bytes) else to_file(content)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def user(*parts):
    """A message in transformers' form. What is not text is an image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


CHAT = [
    user(noise(61, 37), "What is this, and how does it differ from ", noise(23, 90, 1), "\n?"),
    {"role": "assistant", "content": "The first is wider."},
    user("And these?\n", noise(9, 8, 2), noise(200, 5, 3)),
]
