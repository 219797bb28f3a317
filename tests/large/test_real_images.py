"""SmolVLM on a real photo: through both SDKs, from GGUF, and against transformers."""

import base64
import os

import anthropic
import numpy as np
import pytest

from tests.support.checkpoints import real_folder
from tests.support.mmproj import convert_smolvlm
from tests.support.servers import serve
from tests.support.vision import data_url, oracle_chat_scores, our_chat_scores, photo, to_file, user
from tokenmill import LLM, SamplingParams

pytestmark = pytest.mark.skipif(os.environ.get("LARGE_MODELS") != "1", reason="set LARGE_MODELS=1")

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the person wearing?"
ONE_TILE = {"size": {"longest_edge": 512}}


def test_both_sdks_get_a_description():
    content = to_file(photo(), "JPEG")
    text = {"type": "text", "text": "Describe this picture."}
    source = {
        "type": "base64",
        "media_type": "image/jpeg",
        "data": base64.b64encode(content).decode(),
    }
    with serve(MODEL, "--mm-processor-kwargs.size.longest_edge", 512, "--threads", 1) as served:
        options = {"model": MODEL, "max_tokens": 30, "extra_body": {"temperature": 0}}
        image = {"type": "image_url", "image_url": {"url": data_url(content)}}
        chat = served.client.chat.completions.create(
            messages=[{"role": "user", "content": [image, text]}], **options
        )
        with anthropic.Anthropic(base_url=served.url, api_key="none") as client:
            image = {"type": "image", "source": source}
            message = client.messages.create(
                messages=[{"role": "user", "content": [image, text]}], **options
            )
    assert "uniform" in chat.choices[0].message.content
    assert message.content[0].text == chat.choices[0].message.content
    assert message.usage.cache_read_input_tokens >= 64


def test_ids_and_logprobs_are_those_of_transformers():
    import transformers

    settings = {"size": {"longest_edge": 1024}}  # two tiles and the whole
    processor = transformers.AutoProcessor.from_pretrained(MODEL, **settings)
    chat = [
        user(photo().crop((0, 100, 512, 340)), QUESTION),
        {"role": "assistant", "content": "A cap."},
    ]
    expected_ids, expected = oracle_chat_scores(processor, MODEL, chat)
    with LLM(MODEL, dtype="float32", threads=1, mm_processor_kwargs=settings) as llm:
        token_ids, scores = our_chat_scores(llm, chat)
    assert token_ids == expected_ids
    print("LARGEST", np.abs(scores - expected).max(), len(token_ids))
    assert np.abs(scores - expected).max() < 0.002


def test_from_gguf_files(tmp_path):
    convert_smolvlm(real_folder(MODEL), tmp_path / "gguf")
    with LLM(tmp_path / "gguf", threads=1, mm_processor_kwargs=ONE_TILE) as llm:
        params = SamplingParams(max_tokens=20, temperature=0)
        (output,) = llm.chat([user(photo(), "Describe this picture.")], params)
    assert "uniform" in output.outputs[0].text
