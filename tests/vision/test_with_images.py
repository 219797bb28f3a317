"""Exactness, the caches and fairness with images, and what the Python API takes."""

import json
import socket

import pytest
from typer.testing import CliRunner

from tests.support.vision import CHAT, data_url, noise, to_file, user
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.cli.main import app
from tokenmill.core.errors import InvalidRequestError

PARAMS = SamplingParams(max_tokens=12, seed=1, logprobs=0, ignore_eos=True)
PICTURE, OTHER = noise(61, 37), noise(61, 37, 1)


def bits(output):
    return [(choice.token_ids, choice.cumulative_logprob) for choice in output.outputs]


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    with LLM(tiny_vlm("idefics3"), threads=1) as llm:
        yield llm


@pytest.fixture
def calls(monkeypatch):
    """The backend's work, in order: the name of each stage, and the rows of each step."""
    calls, encode, forward = [], CpuBackend.encode, CpuBackend.forward

    def note_stage(self, graph, batch):
        calls.append(graph)
        return encode(self, graph, batch)

    def note_step(self, batch):
        calls.append(len(batch.token_ids))
        forward(self, batch)

    monkeypatch.setattr(CpuBackend, "encode", note_stage)
    monkeypatch.setattr(CpuBackend, "forward", note_step)
    return calls


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_same_bits_alone_cached_and_in_a_crowd_short_of_pages(tiny_vlm, name):
    chats = [CHAT, CHAT[:1], [user("Hi " * 9)], [user(OTHER, "Hi")], [user(PICTURE, "Hi")]]
    params = SamplingParams(max_tokens=100, n=2, seed=1, logprobs=0, ignore_eos=True)
    with LLM(tiny_vlm(name), threads=1, enable_prefix_caching=False, speculation="off") as llm:
        alone = [bits(llm.chat(chat, params)[0]) for chat in chats]
    small = {"max_num_batched_tokens": 11, "max_model_len": 448, "kv_cache_memory": "400KiB"}
    with LLM(tiny_vlm(name), threads=1, **small) as llm:
        for _ in range(2):
            assert list(map(bits, llm.chat(chats, params))) == alone
        assert llm._executor.model.source.stats.num_preemptions > 0


def test_a_second_question_neither_encodes_nor_prefills_the_picture(llm, calls):
    picture = noise(61, 37, 5)
    (first,) = llm.chat([user(picture, "What is it, and where?")], PARAMS)
    assert calls.count("vision.embed") == 7
    calls.clear()
    (second,) = llm.chat([user(to_file(picture, "BMP"), "Why?")], PARAMS)
    (later,) = llm.chat([user("Other words come first.", picture)], PARAMS)
    assert "vision.embed" not in calls
    assert (first.num_cached_tokens, second.num_cached_tokens, later.num_cached_tokens) == (
        0,
        48,
        0,
    )


def test_pictures_that_differ_share_no_pages_nor_do_salts_features(llm, calls):
    picture = noise(48, 32, 6)
    llm.chat([user(picture, "?")], PARAMS)
    picture.putpixel((0, 0), (1, 2, 3))
    assert llm.chat([user(picture, "?")], PARAMS)[0].num_cached_tokens == 0
    calls.clear()
    llm.chat([user(picture, "?")], SamplingParams(max_tokens=1, cache_salt="other"))
    assert calls.count("vision.embed") == 7


def test_a_stream_takes_a_step_between_any_two_stages(llm, calls):
    long = SamplingParams(max_tokens=900, ignore_eos=True)
    llm.chat([[user("Hi")], [user(noise(61, 37, 7))]], [long, PARAMS])
    stages = [index for index, call in enumerate(calls) if isinstance(call, str)]
    beside_the_stream = [index for index in stages if index < stages[0] + 300]
    assert len(beside_the_stream) > 2
    assert not any(index + 1 in stages for index in beside_the_stream)


def test_multi_modal_data(llm):
    (chat,) = llm.chat([user(PICTURE, "or", OTHER)], PARAMS)
    text = "<turn>user\n<image>or<image><end>\n<turn>assistant\n"
    data = {"multi_modal_data": {"image": [PICTURE, to_file(OTHER)]}}
    prompts = [{"prompt": text}, {"prompt_token_ids": llm.get_tokenizer().encode(text)}]
    for output in llm.generate([prompt | data for prompt in prompts], PARAMS):
        assert (output.prompt_token_ids, bits(output)) == (chat.prompt_token_ids, bits(chat))
    for wrong in ("<image>", "<image>" * 3):
        with pytest.raises(InvalidRequestError, match="<image> once for each of its images"):
            llm.generate({"prompt": wrong} | data)


def test_a_line_of_a_batch(llm, tiny_vlm, tmp_path):
    part = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
    messages = [{"role": "user", "content": [part]}]
    body = {"messages": messages, "max_tokens": 5, "temperature": 0}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    files = [str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    CliRunner().invoke(app, ["batch", *files, "--model", str(tiny_vlm("idefics3")), "--threads=1"])
    reply = json.loads((tmp_path / "out").read_text())["response"]["body"]
    (expected,) = llm.chat(messages, SamplingParams(max_tokens=5, temperature=0))
    assert reply["choices"][0]["message"]["content"] == expected.outputs[0].text
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)


def test_an_image_block_of_llama_index(llm, tiny_vlm):
    from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock

    from tokenmill.llama_index import Tokenmill

    wrapper = Tokenmill(model=str(tiny_vlm("idefics3")), vllm_kwargs={"threads": 1})
    blocks = [ImageBlock(image=to_file(PICTURE)), TextBlock(text="Why?")]
    reply = wrapper.chat([ChatMessage(blocks=blocks)], max_tokens=9, temperature=0)
    wrapper.close()
    (expected,) = llm.chat([user(PICTURE, "Why?")], SamplingParams(max_tokens=9, temperature=0))
    assert reply.message.content == expected.outputs[0].text


def test_a_typed_placeholder_stays_text_or_is_refused(llm, tiny_vlm):
    placeholder, chat = llm.get_tokenizer().encode("<image>")[0], [user("<image>", PICTURE)]
    assert llm.chat(chat, PARAMS)[0].prompt_token_ids.count(placeholder) == 7 * 4
    with (
        LLM(tiny_vlm("idefics3"), threads=1, allow_control_tokens=True) as trusting,
        pytest.raises(InvalidRequestError, match="take it out of the messages"),
    ):
        trusting.chat(chat)


def test_truncation_drops_whole_images_only(llm, tiny_vlm):
    last_turn = [user(OTHER, "And this?")]
    (expected,) = llm.chat(last_turn, PARAMS)
    chat = [user(PICTURE), {"role": "assistant", "content": "A cat."}, *last_turn]
    with LLM(tiny_vlm("idefics3"), threads=1, truncate=True, max_model_len=100) as short:
        assert bits(short.chat(chat, PARAMS)[0]) == bits(expected)
    keep = {"max_tokens": 12, "seed": 1, "logprobs": 0, "ignore_eos": True}
    length = len(expected.prompt_token_ids)
    (cut,) = llm.chat(chat, SamplingParams(**keep, truncate_prompt_tokens=length))
    assert bits(cut) == bits(expected)
    with pytest.raises(InvalidRequestError, match=r"cut through the image at messages\[2\]"):
        llm.chat(chat, SamplingParams(truncate_prompt_tokens=length - 20))


def test_nothing_is_fetched_or_read_unless_the_operator_says_so(llm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        with pytest.raises(InvalidRequestError, match="--allowed-media-domains"):
            llm.chat([{"role": "user", "content": [{"type": "image", "url": url}]}])
    PICTURE.save(path := tmp_path / "a.png")
    with pytest.raises(InvalidRequestError, match="--allowed-local-media-path"):
        llm.chat([{"role": "user", "content": [{"type": "image", "url": path.as_uri()}]}])


@pytest.mark.parametrize(
    "settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
def test_the_tower_can_be_left_out(llm, tiny_vlm, settings):
    with LLM(tiny_vlm("idefics3"), threads=1, **settings) as text_only:
        (output,) = text_only.chat([user("Hi")], PARAMS)
        with pytest.raises(InvalidRequestError, match="reads only text"):
            text_only.chat([user(PICTURE)])
    assert bits(output) == bits(llm.chat([user("Hi")], PARAMS)[0])
