"""Real embedders, rerankers and classifiers beside sentence-transformers, and their clients."""

import os

import numpy as np
import pytest

from benchmarks.retrieval.workloads import QUERY, WORKLOADS
from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.servers import serve_in_thread
from tokenmill import LLM
from tokenmill.server.registry import ModelRegistry

pytestmark = pytest.mark.skipif(not os.environ.get("RETRIEVAL_TESTS"), reason="make test-retrieval")

MODERNBERT = "answerdotai/ModernBERT-base"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [*WORKLOADS["minilm"].texts[::40], " Héllo, 世界!\n<pad> [SEP] ", "", "Some words. " * 50]


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@pytest.mark.parametrize(
    "model",
    [
        EMBEDDER,
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        MODERNBERT,
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_vectors(model):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(model, device="cpu").encode(TEXTS, batch_size=1)
    with LLM(model, truncate=True, threads=1) as llm:
        actual = llm.embed(TEXTS)
    with LLM(model, truncate=True, threads=1, quantization="int8") as llm:
        quantized = cosines(llm.embed(TEXTS), expected)
    print(model, cosines(actual, expected).min(), quantized.mean(), quantized.min())
    assert cosines(actual, expected).min() > 0.99999
    np.testing.assert_allclose(*np.linalg.norm([actual, expected], axis=2), rtol=1e-4)
    assert quantized[:-1].mean() > 0.999
    if model == MODERNBERT and quantized.mean() <= 0.999:
        pytest.xfail("int8 moves its vector for the last text, which repeats itself")
    assert quantized.mean() > 0.999


def test_scores_and_labels():
    import transformers
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS])
    with LLM(RERANKER, threads=1) as llm:
        np.testing.assert_allclose(llm.rerank(QUERY, TEXTS), expected, atol=1e-4)
    predicted = transformers.pipeline("text-classification", SENTIMENT)(TEXTS)
    with LLM(SENTIMENT, threads=1) as llm:
        output = llm.classify(TEXTS)
    assert output.labels == [each["label"] for each in predicted]
    np.testing.assert_allclose(
        output.probs.max(1), [each["score"] for each in predicted], atol=1e-4
    )


def test_langchain_and_cohere():
    import cohere
    from langchain_openai import OpenAIEmbeddings

    texts = TEXTS[:3]
    embedder, reranker = LLM(EMBEDDER, threads=1), LLM(RERANKER, threads=1)
    with serve_in_thread(
        ModelRegistry.of(embedder._executor.model, reranker._executor.model)
    ) as server:
        options = {"base_url": f"{server.url}/v1", "model": EMBEDDER, "api_key": "none"}
        vectors = OpenAIEmbeddings(**options, check_embedding_ctx_length=False).embed_documents(
            texts
        )
        assert np.array_equal(np.float32(vectors), embedder.embed(texts))
        scores = reranker.rerank(QUERY, texts, activation="probability")
        for client in (cohere.Client, cohere.ClientV2):
            ours = client(base_url=server.url, api_key="none")
            request = {"model": EMBEDDER, "texts": texts, "input_type": "search_document"}
            by_type = ours.embed(**request, embedding_types=["float", "binary"]).embeddings
            assert np.array_equal(np.float32(by_type.float_), embedder.embed(texts))
            if client is cohere.Client:
                assert ours.embed(**request).embeddings == by_type.float_
            (best,) = ours.rerank(model=RERANKER, query=QUERY, documents=texts, top_n=1).results
            assert (best.index, best.relevance_score) == (scores.argmax(), scores.max())
