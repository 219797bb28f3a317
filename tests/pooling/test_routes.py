"""An embedder, a reranker, a classifier and a chat model on one port, through their clients."""

import base64
import json

import numpy as np
import openai
import pytest
import tokenizers
from huggingface_hub import InferenceClient

from tests.support.checkpoints import real_folder, save_babbler
from tests.support.encoders import EMBEDDER, RERANKER, run_oracle, save_encoder
from tests.support.servers import serve_in_thread
from tokenmill.cli.batch.run import run_batch
from tokenmill.cli.chat.clients import remote_client
from tokenmill.core.config import ModelConfig
from tokenmill.core.server_config import HostingConfig, ServerConfig
from tokenmill.server.registry import ModelRegistry

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
]
LOGITS = [-4.320077, 8.607138]  # as the reranker's model card gives them
LONG = "word " * 600


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    kind, labels = "AutoModelForSequenceClassification", {0: "bad", 1: "good"}
    return save_encoder("bert", folder, kind, id2label=labels), folder


def serving(models, config=None):
    hosted = [
        (ModelConfig(served_model_name=name, threads=1, **own), HostingConfig())
        for name, own in models.items()
    ]
    registry = ModelRegistry(hosted, config or ServerConfig())
    registry.start()
    return serve_in_thread(registry, config)


@pytest.fixture(scope="module")
def served(tmp_path_factory, classifier, embedder):
    babbler = save_babbler(tmp_path_factory.mktemp("babbler"))
    models = {
        "chat": {"model": str(babbler), "load_format": "dummy"},
        "embedder": {"model": EMBEDDER},
        "classifier": {"model": str(classifier[1])},
        "reranker": {"model": str(real_folder(RERANKER))},
    }
    with serving(models) as server:
        yield server


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def test_models_say_what_they_do_before_they_are_loaded(served):
    assert {m["id"]: m["tasks"] for m in ok(served.get("/v1/models"))["data"]} == {
        "chat": ["chat"],
        "embedder": ["embed"],
        "classifier": ["classify"],
        "reranker": ["rerank", "classify"],
    }


def test_every_door_gives_the_same_bits(served, embedder, tmp_path):
    expected, create = embedder.embed(DOCUMENTS), served.client.embeddings.create
    reply = create(model="embedder", input=DOCUMENTS)  # in base64
    tokenizer = tokenizers.Tokenizer.from_file(str(real_folder(EMBEDDER) / "tokenizer.json"))
    num_tokens = sum(sum(tokenizer.encode(text).attention_mask) for text in DOCUMENTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == num_tokens
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": DOCUMENTS}}
    (tmp_path / "in").write_text(json.dumps(line))
    run_batch(
        tmp_path / "in", tmp_path / "out", ModelConfig(model=EMBEDDER, threads=1), ServerConfig()
    )
    batch = json.loads((tmp_path / "out").read_text())["response"]["body"]
    for vectors in (
        [item.embedding for item in reply.data],
        [d.embedding for d in create(model="", input=DOCUMENTS, encoding_format="float").data],
        [item["data"] for item in ok(served.post("/pooling", input=DOCUMENTS))["data"]],
        [item["embedding"] for item in batch["data"]],
        ok(served.post("/embed", inputs=DOCUMENTS)),
        ok(served.post("/v1/embed", texts=DOCUMENTS))["embeddings"],
        ok(served.post("/v2/embed", texts=DOCUMENTS))["embeddings"]["float"],
        InferenceClient(f"{served.url}/embed").feature_extraction(DOCUMENTS),
    ):
        assert np.array_equal(np.float32(vectors), expected)
    assert served.metrics()["vllm:prompt_tokens_total embedder"] >= 5 * num_tokens


def test_dimensions_are_cut_and_then_normalized(served, embedder):
    (item,) = served.client.embeddings.create(model="embedder", input=QUERY, dimensions=9).data
    start = embedder.embed(QUERY)[:9]
    np.testing.assert_allclose(item.embedding, start / np.linalg.norm(start), atol=1e-6)


def test_ids_are_taken_only_from_a_client_that_means_them(served, embedder):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        served.client.embeddings.create(model="embedder", input=[[15339, 1917]])
    tokens = ok(served.post("/tokenize", model="embedder", prompt=QUERY))["tokens"]
    for ids, adds in ((tokens, False), (tokens[1:-1], True)):
        (item,) = ok(served.post("/v1/embeddings", input=ids, add_special_tokens=adds))["data"]
        assert np.array_equal(np.float32(item["embedding"]), embedder.embed(QUERY))


def test_coheres_types_and_truncation(served, embedder):
    text, kinds = LONG + QUERY, ["float", "base64", "binary", "ubinary"]
    body = {"texts": [text], "input_type": "search_query", "output_dimension": 16}
    reply = ok(served.post("/v2/embed", **body, embedding_types=kinds, truncate="START"))
    floats, encoded, signed, unsigned = (reply["embeddings"][kind][0] for kind in kinds)
    expected = embedder.embed(text, dimensions=16, truncate=True, truncation_side="left")
    assert np.array_equal(np.float32(floats), expected)
    assert base64.b64decode(encoded) == expected.tobytes()
    assert "".join(f"{byte:08b}" for byte in unsigned) == "".join("01"[v > 0] for v in floats)
    assert signed == [byte - 128 for byte in unsigned]
    assert ok(served.post("/v2/embed", **body))["embeddings"]["float"] != [floats]
    assert served.post("/v2/embed", **body, truncate="NONE").json()["error"]["param"] == "texts"


def test_the_terminal_talks_to_the_first_model_that_chats(classifier, tmp_path):
    chat = {"model": str(save_babbler(tmp_path)), "load_format": "dummy"}
    with (
        serving({"classifier": {"model": str(classifier[1])}, "chat": chat}) as server,
        remote_client(server.url, None, None) as stream_reply,
    ):
        pieces = stream_reply([{"role": "user", "content": "Hi"}], {"max_tokens": 1})
        assert sum(piece.num_tokens for piece in pieces) == 1


def test_token_vectors(served, embedder):
    body = {"input": ["a", QUERY], "task": "token_embed", "normalize": False}
    _, item = ok(served.post("/pooling", **body, encoding_format="base64"))["data"]
    rows = np.frombuffer(base64.b64decode(item["data"]), "<f4").reshape(9, 384)
    np.testing.assert_allclose(rows.mean(0), embedder.embed(QUERY, normalize=False), atol=1e-6)


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents")])
def test_score(served, embedder, names):
    body = dict(zip(names, (QUERY, DOCUMENTS), strict=True))
    for model, expected in (
        (None, LOGITS),
        ("embedder", embedder.embed(DOCUMENTS) @ embedder.embed(QUERY)),
    ):
        data = ok(served.post("/score", model=model, **body))["data"]
        assert [item["score"] for item in data] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank(served, path):
    documents = [{"text": DOCUMENTS[0], "id": 1}, DOCUMENTS[1], LONG]
    (best,) = ok(served.post(path, query=QUERY, documents=documents, top_n=1))["results"]
    score = pytest.approx(1 / (1 + np.exp(-LOGITS[1])))
    assert best == {"index": 1, "relevance_score": score, "document": {"text": DOCUMENTS[1]}}


def test_max_tokens_per_doc(served):
    def scores(document, **options):
        return ok(served.post("/score", queries=QUERY, documents=document, **options))["data"]

    assert scores(DOCUMENTS[0], max_tokens_per_doc=3) == scores("Berlin is well")


def test_tei_rerank(served):
    body = {"query": QUERY, "texts": DOCUMENTS, "raw_scores": True, "return_text": True}
    assert ok(served.post("/rerank", **body)) == [
        {"index": i, "score": pytest.approx(LOGITS[i], abs=1e-4), "text": DOCUMENTS[i]}
        for i in (1, 0)
    ]


def test_classify_and_predict(served, classifier):
    def expected(*texts):
        weights = np.exp(run_oracle(classifier[0], *texts))
        return dict(zip(("bad", "good"), weights / weights.sum(), strict=True))

    def predicted(labels):
        assert labels[0]["score"] >= labels[1]["score"]
        return pytest.approx({each["label"]: each["score"] for each in labels}, abs=1e-5)

    (item,) = ok(served.post("/classify", input="ab"))["data"]
    assert item["probs"] == pytest.approx(list(expected("ab").values()), abs=1e-5)
    assert item["label"] == max(expected("ab"), key=expected("ab").get)
    assert predicted(ok(served.post("/predict", inputs=["a", "b"]))) == expected("a", "b")
    single, pair = ok(served.post("/predict", inputs=[["a"], ["a", "b"]]))
    assert (predicted(single), predicted(pair)) == (expected("a"), expected("a", "b"))


def test_a_server_of_one_model_answers_at_its_root(classifier, embedder):
    with serving({"embedder": {"model": EMBEDDER}}) as server:
        client = InferenceClient(server.url)
        assert np.array_equal(client.feature_extraction(QUERY), [embedder.embed(QUERY)])
        assert client.sentence_similarity(QUERY, [QUERY]) == pytest.approx([1])
        info = ok(server.get("/info"))
        assert (info["model_type"], info["max_input_length"]) == (
            {"embedding": {"pooling": "mean"}},
            256,
        )
    with serving({"classifier": {"model": str(classifier[1])}}) as server:
        labels = InferenceClient(server.url).text_classification("a")
        assert {each.label for each in labels} == {"bad", "good"}
        assert ok(server.get("/info"))["model_type"]["classifier"]["label2id"]["good"] == 1


def test_a_long_text_is_cut_only_where_that_is_asked_for_or_usual(served, embedder):
    cut = embedder.embed("word " * 254)
    for body in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        (item,) = ok(served.post("/v1/embeddings", input=LONG, **body))["data"]
        assert np.array_equal(np.float32(item["embedding"]), cut)
    assert np.array_equal(np.float32(ok(served.post("/embed", inputs=LONG * 1000))), [cut])


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", LONG]},
            400,
            "index 1 has 602 tokens, and the limit is 256",
        ),
        ("/v1/embeddings", {"input": LONG * 999}, 400, "index 0 has over 13"),
        ("/embed", {"inputs": LONG, "truncate": False}, 413, '"error_type":"Validation"'),
        ("/embed", {"inputs": []}, 400, '"error_type":"Empty"'),
        ("/embed", {"inputs": "a", "model": "chat"}, 424, "cannot embed. Use embedder."),
        ("/score", {"text_1": QUERY, "text_2": ["a", LONG]}, 400, "index 1 has 610"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, 400, "2 queries for 1 documents"),
        ("/v1/embeddings", {"input": []}, 400, "input is empty"),
        ("/v1/embeddings", {"input": [[]], "add_special_tokens": False}, 400, "at least one token"),
        ("/v1/embeddings", {"input": [2**70], "add_special_tokens": True}, 400, "0 to 30521"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "from 1 to 384"),
        (
            "/v1/embeddings",
            {"input": "a", "truncate_prompt_tokens": 0},
            400,
            "truncate_prompt_tokens must",
        ),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, 400, "chat can chat, but cannot embed"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, 400, "cannot chat. Use chat."),
        (
            "/v1/rerank",
            {"query": "a", "documents": ["b"], "model": "classifier"},
            400,
            "Use reranker",
        ),
        (
            "/pooling",
            {"input": "a", "model": "classifier", "task": "token_classify"},
            400,
            "Use classify",
        ),
        ("/predict", {"inputs": ["a", "b", "c"]}, 413, "one text or a pair"),
    ],
)
def test_bad_requests(served, path, body, status, message):
    response = served.post(path, **body)
    assert (response.status_code, message in response.text) == (status, True), response.text


def test_the_memory_budget_covers_the_results():
    with serving({"e": {"model": EMBEDDER}}, ServerConfig(max_request_memory="8MiB")) as server:
        response = server.post("/v1/embeddings", input=["a"] * 5000)
        assert response.json()["error"]["code"] == "request_too_large"
        assert len(ok(server.post("/v1/embeddings", input=["a"] * 100))["data"]) == 100
