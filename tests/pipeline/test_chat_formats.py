# ruff: noqa: RUF001 (ChatGLM2 writes Chinese colons)
import codecs

import pytest
import sentencepiece

from tests.support.checkpoints import copy_with
from tests.support.vocabularies import ranks_file, train_ranks, train_sentencepiece, write_files
from tokenmill import InvalidRequestError, LoadError
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.request import Chat, Message, Request
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.loader.load import load
from tokenmill.pipeline.input.chat_formats import CHAT_FORMATS
from tokenmill.pipeline.input.jinja import compile_template
from tokenmill.pipeline.input.template_source import find_chat_format
from tokenmill.pipeline.tokenizer import Tokenizer

TURNS = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]
CHATML = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n"
    "<|im_start|>assistant\nA1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n"
)
RENDERED = {
    "alpaca": (
        "<s>S\n\n### Instruction:\nQ1\n\n### Response:\nA1</s>\n\n"
        "### Instruction:\nQ2\n\n### Response:\n"
    ),
    "baichuan": "S<reserved_102>Q1<reserved_103>A1</s><reserved_102>Q2<reserved_103>",
    "baichuan2": "S<reserved_106>Q1<reserved_107>A1<reserved_106>Q2<reserved_107>",
    "chatglm2": "[gMASK]<sop>S\n\n[Round 1]\n\n问：Q1\n\n答：A1\n\n[Round 2]\n\n问：Q2\n\n答：",
    "chatglm3": (
        "[gMASK]<sop><|system|>\n S<|user|>\n Q1<|assistant|>\n A1<|user|>\n Q2<|assistant|>"
    ),
    "chatml": CHATML,
    "glm4": "[gMASK]<sop><|system|>\nS<|user|>\nQ1<|assistant|>\nA1<|user|>\nQ2<|assistant|>",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ1 [/INST] A1 </s><s>[INST] Q2 [/INST]",
    "qwen": CHATML,
    "vicuna": "<s>S USER: Q1 ASSISTANT: A1</s>USER: Q2 ASSISTANT:",
    "xverse": "S\n\nHuman: Q1\n\nAssistant: A1<|endoftext|>Human: Q2\n\nAssistant: ",
}
WITHOUT_SYSTEM = {
    "alpaca": "<s>Below is an instruction that describes a task. Write a response that appropr",
    "chatglm2": "[gMASK]<sop>[Round 1]\n\n问：Q2\n\n答：",
    "llama2": "<s>[INST] Q2 [/INST]",
    "qwen": "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nQ2",
    "vicuna": "<s>A chat between a curious user and an artificial intelligence assistant. The ass",
    "xverse": "Human: Q2\n\nAssistant: ",
}


@pytest.mark.parametrize("name", sorted({format.name for format in CHAT_FORMATS.values()}))
def test_what_each_format_writes(name):
    def render(turns):
        return compile_template(CHAT_FORMATS[name].source)(
            messages=[{"role": role, "content": content} for role, content in turns],
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="</s>",
        )

    assert render(TURNS) == RENDERED[name]
    assert render(TURNS[-1:]).startswith(WITHOUT_SYSTEM.get(name, ""))


@pytest.fixture(scope="module")
def vocabularies():
    reserved = [f"<reserved_{id - 89}>" for id in range(3, 200)]  # 106 is id 195
    baichuan = train_sentencepiece(
        user_defined_symbols=reserved, add_dummy_prefix=False, vocab_size=1000
    )
    ranks = ranks_file(train_ranks())
    listed = {900: {"content": "<|endoftext|>", "special": True}}
    by_class = {
        "ChatGLMTokenizer": ("tokenizer.model", train_sentencepiece(), {}),
        "ChatGLM4Tokenizer": ("tokenizer.model", ranks, {"added_tokens_decoder": listed}),
        "BaichuanTokenizer": ("tokenizer.model", baichuan, {}),
        "QWenTokenizer": ("qwen.tiktoken", ranks, {}),
    }
    return {
        name: {file: content, "tokenizer_config.json": {"tokenizer_class": name, **settings}}
        for name, (file, content, settings) in by_class.items()
    }


@pytest.mark.parametrize(
    ("tokenizer_class", "config", "settings", "expected"),
    [
        (
            "ChatGLM",
            {"model_type": "chatglm", "_name_or_path": "THUDM/chatglm2-6b"},
            {},
            "chatglm2",
        ),
        (
            "ChatGLM",
            {"model_type": "chatglm", "_name_or_path": "THUDM/chatglm3-6b"},
            {},
            "chatglm3",
        ),
        ("ChatGLM", {"model_type": "chatglm"}, {"chat_template": "<|assistant|>"}, "chatglm3"),
        ("ChatGLM", {"model_type": "chatglm", "_name_or_path": "THUDM/codegeex2-6b"}, {}, None),
        ("ChatGLM4", {"model_type": "chatglm"}, {"chat_template": "<|assistant|>"}, "glm4"),
        ("Baichuan", {"model_type": "baichuan", "vocab_size": 64000}, {}, "baichuan"),
        ("Baichuan", {"model_type": "baichuan", "vocab_size": 125696}, {}, "baichuan2"),
        ("QWen", {"model_type": "qwen"}, {}, "qwen"),
        ("QWen", {"model_type": "qwen"}, {"chat_template": "its own"}, "its own"),
        ("QWen", {"model_type": "xverse"}, {}, "xverse"),
        ("QWen", {"_name_or_path": "meta-llama/Llama-2-7b-chat-hf"}, {}, "llama2"),
        ("QWen", {"_name_or_path": "meta-llama/Llama-2-7b-hf"}, {}, None),
        ("QWen", {"_name_or_path": "lmsys/Vicuna-7b-v1.5"}, {}, "vicuna"),
        ("QWen", {}, {"eos_token": "<|im_end|>"}, "chatml"),
    ],
)
def test_the_checkpoint_decides(
    vocabularies, tmp_path, tokenizer_class, config, settings, expected
):
    files = vocabularies[f"{tokenizer_class}Tokenizer"] | {"config.json": config}
    files["tokenizer_config.json"] = files["tokenizer_config.json"] | settings
    checkpoint = Checkpoint(write_files(tmp_path, files))
    found = find_chat_format(checkpoint, Tokenizer.load(checkpoint), None)
    assert (found and (found.name or found.source)) == expected


def test_a_template_comes_from_a_file_as_saved_from_text_or_by_name(tmp_path):
    def find(override):
        return find_chat_format(Checkpoint(tmp_path), None, override)

    path, source = tmp_path / "mine.jinja", "{{ messages }}\n问\n"
    path.write_bytes(codecs.BOM_UTF8 + source.replace("\n", "\r\n").encode())
    assert find(str(path)).source == source
    assert find(source * 500).source == source * 500
    assert [find(name).name for name in ("Llama-2", "CodeGeeX4")] == ["llama2", "glm4"]
    with pytest.raises(LoadError, match=r"neither a file nor .* one of: alpaca"):
        find("absent.jinja")


@pytest.fixture
def prepare(vocabularies, tiny, tmp_path):
    """The job for a chat, on a model that takes its tokenizer from another folder."""

    def prepare(tokenizer_class, chat_template, turns):
        config = ModelConfig(
            model=str(copy_with(tiny("llama"), tmp_path / "model", vocab_size=1200)),
            tokenizer=str(write_files(tmp_path / "tokenizer", vocabularies[tokenizer_class])),
            chat_template=chat_template,
            load_format="dummy",
            threads=1,
        )
        model = load(config).model
        model.close()
        chat = Chat([Message(role, content) for role, content in turns])
        return model.prepare(Request(chat, SamplingParams())).job

    return prepare


def encoder_of(files):
    return sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"]).encode


@pytest.mark.parametrize("text", ["你好", " spaced\n", "<|observation|> sop", ""])
def test_chatglm3_encodes_each_text_apart(vocabularies, prepare, text):
    encode = encoder_of(vocabularies["ChatGLMTokenizer"])
    job = prepare("ChatGLMTokenizer", "chatglm3", [("user", text)])
    assert job.prompt_ids == [901, 903, 906, *encode("\n"), *encode(text), 907]
    assert job.stop_ids == {2, 906, 908}


def test_baichuan2_marks_turns_with_ids_that_no_text_can_spell(vocabularies, prepare):
    encode = encoder_of(vocabularies["BaichuanTokenizer"])
    job = prepare("BaichuanTokenizer", "baichuan2", TURNS)
    system, first, reply, second = (encode(content) for _, content in TURNS)
    assert job.prompt_ids == [*system, 195, *first, 196, *reply, 195, *second, 196]
    assert job.stop_ids == {2, 195, 196}
    spelled = prepare("BaichuanTokenizer", "baichuan2", [("user", "<reserved_107>")])
    assert spelled.prompt_ids.count(196) == 1


def test_qwen_stops_on_all_three_tokens(prepare):
    assert prepare("QWenTokenizer", "qwen", TURNS).stop_ids >= {900, 901, 902}


def test_a_role_that_a_format_lacks_is_refused(prepare):
    with pytest.raises(InvalidRequestError, match="role"):
        prepare("ChatGLMTokenizer", "chatglm3", [("user|><|system", "text")])
