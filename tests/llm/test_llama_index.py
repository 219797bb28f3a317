import asyncio

import pytest
from llama_index.core import PromptTemplate, VectorStoreIndex
from llama_index.core.llms import ChatMessage, ImageBlock
from llama_index.core.schema import TextNode

from tests.support.checkpoints import SMOLLM
from tests.support.encoders import EMBEDDER, RERANKER
from tokenmill import InvalidRequestError, LoadError, SamplingParams
from tokenmill.llama_index import Tokenmill, TokenmillEmbedding, TokenmillRerank

PROMPT = "One, two, three,"
MESSAGES = [ChatMessage(role="system", content="Be brief."), ChatMessage(content="Hello!")]
GREEDY = SamplingParams(temperature=0, max_tokens=4)


def load(**fields):
    engine = {"swap_space": 1, "gpu_memory_utilization": 0.5, "threads": 1, "max_model_len": 256}
    return Tokenmill(model=SMOLLM, temperature=0, max_new_tokens=4, vllm_kwargs=engine, **fields)


@pytest.fixture(scope="module")
def llm():
    llm = load(tensor_parallel_size=1, top_k=-1)
    yield llm
    llm.close()


async def listed(stream):
    return [piece async for piece in await stream]


def test_the_four_ways_to_complete(llm, smollm):
    expected = smollm.generate(PROMPT, GREEDY)[0].outputs[0].text
    assert llm.complete(PROMPT).text == asyncio.run(llm.acomplete(PROMPT)).text == expected
    for pieces in (
        list(llm.stream_complete(PROMPT)),
        asyncio.run(listed(llm.astream_complete(PROMPT))),
    ):
        assert pieces[0].text == " four"
        assert pieces[-1].text == "".join(piece.delta for piece in pieces) == expected


def test_the_four_ways_to_chat(llm, smollm):
    conversation = [{"role": m.role.value, "content": m.content} for m in MESSAGES]
    text = smollm.chat(conversation, GREEDY)[0].outputs[0].text
    expected = ChatMessage(role="assistant", content=text)
    assert llm.chat(MESSAGES).message == asyncio.run(llm.achat(MESSAGES)).message == expected
    for pieces in (
        list(llm.stream_chat(MESSAGES)),
        asyncio.run(listed(llm.astream_chat(MESSAGES))),
    ):
        assert pieces[-1].message == expected
        assert pieces[0].delta != text == "".join(piece.delta for piece in pieces)


def test_a_call_can_set_its_own_sampling(llm):
    response = llm.complete(PROMPT, stop=[","], logprobs=2)
    assert (response.text, response.logprobs[0][0].token) == (" four", " four")
    assert (llm.metadata.context_window, llm.metadata.is_chat_model) == (256, True)


def test_prompt_functions_replace_the_template_and_apply_once():
    llm = load(
        messages_to_prompt=lambda messages: PROMPT,
        completion_to_prompt=lambda text: f"{text} three,",
    )
    assert not llm.metadata.is_chat_model
    assert llm.chat(MESSAGES).raw.prompt == llm.complete("One, two,").raw.prompt == PROMPT
    assert llm.predict(PromptTemplate("One, {next},"), next="two").startswith(" four")


def test_what_it_cannot_do_is_refused(llm):
    with pytest.raises(InvalidRequestError, match="only text"):
        llm.chat([ChatMessage(blocks=[ImageBlock(image=b"x")])])
    with pytest.raises(LoadError, match="dtype"):
        load(dtype="int3")
    with pytest.raises(ValueError, match="max_new_token"):
        load(max_new_token=4)


def test_an_index_retrieves_and_reranks():
    texts = ["Cats purr.", "Berlin has museums.", "Berlin has 3.5 million people.", "Rain " * 999]
    query, engine = "How many people live in Berlin?", {"llm_kwargs": {"threads": 1}}
    embedder, reranker = (
        TokenmillEmbedding(EMBEDDER, **engine),
        TokenmillRerank(RERANKER, top_n=1, **engine),
    )
    index = VectorStoreIndex([TextNode(text=text) for text in texts], embed_model=embedder)
    found = asyncio.run(index.as_retriever(similarity_top_k=2).aretrieve(query))
    assert {each.text for each in found} == set(texts[1:3])
    (best,) = reranker.postprocess_nodes(found[::-1], query_str=query)
    assert best.text == texts[2] and best.score > 1
    embedder.close(), reranker.close()
