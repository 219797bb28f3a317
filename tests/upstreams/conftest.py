import contextlib
import json

import pytest
import tokenizers

from tests.support import real_triton
from tests.support.servers import serve_in_thread
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load

_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """A folder. <s> is id 0 and starts every text, <|im_end|> is 2, and each byte is a token."""
    folder = tmp_path_factory.mktemp("tokenizer")
    specials = ["<s>", "<|im_start|>", "<|im_end|>"]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate(specials + letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def front(byte_tokenizer):
    """Starts our server in front of a URL."""
    with contextlib.ExitStack() as servers:

        def start(url, **settings):
            settings = {"tokenizer": byte_tokenizer, "max_model_len": 500} | settings
            model = load(ModelConfig.from_keywords(url, settings)).model
            return servers.enter_context(serve_in_thread(model))

        yield start


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    if not real_triton.VENV.exists():
        pytest.skip("`make test` installs a Triton server, on Linux.")
    with real_triton.run_triton(tmp_path_factory.mktemp("triton")) as running:
        yield running
