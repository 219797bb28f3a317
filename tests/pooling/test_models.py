"""Each family of embedders and classifiers against transformers, on random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import SMOLLM, copy_with, real_folder
from tests.support.encoders import (
    ENCODERS,
    TEXTS,
    run_oracle,
    save_encoder,
    save_modules,
    tokenize,
)
from tokenmill import LLM, InvalidRequestError, LoadError
from tokenmill.core.pooling import PoolingRequest
from tokenmill.pipeline.pooling.templated import QWEN3_RERANKER_TEMPLATE

MEAN = "Pooling", {"pooling_mode_mean_tokens": True}


def load(folder, **settings):
    return LLM(folder, **{"threads": 1} | settings)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=3e-5)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return save_encoder("bert", folder), folder


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert[1], tmp_path / "copy")


@pytest.mark.parametrize("name", ENCODERS)
def test_vectors(name, tmp_path):
    oracle = save_encoder(name, tmp_path)
    with load(save_modules(tmp_path, MEAN)) as llm:
        assert_close(llm.embed(TEXTS), [run_oracle(oracle, text).mean(0) for text in TEXTS])


@pytest.mark.parametrize("name", [name for name in ENCODERS if name != "gemma3_text"])
def test_labels_of_pairs(name, tmp_path):
    labels = {0: "bad", 1: "fair", 2: "good"}
    oracle = save_encoder(name, tmp_path, "AutoModelForSequenceClassification", id2label=labels)
    pairs = [(TEXTS[2], text) for text in TEXTS[1:]]
    expected = torch.tensor(np.array([run_oracle(oracle, *pair) for pair in pairs])).softmax(1)
    with load(tmp_path) as llm:
        output = llm.classify(pairs)
    assert_close(output.probs, expected)
    assert output.labels == [labels[id] for id in expected.argmax(1).tolist()]


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert"])
def test_labels_of_tokens(name, tmp_path):
    oracle = save_encoder(name, tmp_path, "AutoModelForTokenClassification", num_labels=3)
    with load(tmp_path) as llm:
        request = PoolingRequest(inputs=[TEXTS[2]], is_per_token=True, activation="none")
        run = llm._executor.model.pool(request)
        run.submit_next()
        assert_close(run.finish().rows, run_oracle(oracle, TEXTS[2]))
        with pytest.raises(InvalidRequestError, match="token_classify"):
            llm.classify("a")


def test_a_multi_label_model_has_a_probability_for_each_label(tmp_path):
    kind = "AutoModelForSequenceClassification"
    oracle = save_encoder("bert", tmp_path, kind, problem_type="multi_label_classification")
    with load(tmp_path) as llm:
        assert_close(llm.classify("a").probs[0], 1 / (1 + np.exp(-run_oracle(oracle, "a"))))


def test_modules_and_prompts(bert, folder):
    random = np.random.default_rng(0)
    wide, bias, narrow, shortcut = (
        random.normal(0, 0.1, shape).astype("f4") for shape in [(9, 198), 9, (5, 9), (5, 9)]
    )
    second = {"out_features": 5, "bias": False, "use_residual": True}
    second["activation_function"] = "torch.nn.modules.linear.Identity"
    save_modules(
        folder,
        ("Pooling", {"pooling_mode": ["lasttoken", "max", "mean"], "include_prompt": False}),
        ("Dense", {"out_features": 9}, {"linear.weight": wide, "linear.bias": bias}),
        ("Dense", second, {"linear.weight": narrow, "residual.weight": shortcut}),
        ("Normalize", {}),
        config_sentence_transformers={
            "prompts": {"passage": "p: ", "other": "o "},
            "default_prompt_name": "other",
        },
    )

    def expected(text, num_skipped, size=5):
        rows = run_oracle(bert[0], text)[num_skipped:]
        hidden = np.tanh(wide @ np.concatenate([rows[-1], rows.max(0), rows.mean(0)]) + bias)
        vector = ((narrow + shortcut) @ hidden)[:size]
        return vector / np.linalg.norm(vector)

    with load(folder) as llm:
        assert_close(llm.embed("abc"), expected("o abc", 2))
        assert_close(llm.embed("abc", prompt_name="document"), expected("p: abc", 3))
        assert_close(llm.embed("abc", prompt_name="query", dimensions=3), expected("abc", 0, 3))
        cosine = expected("x", 0) @ expected("p: abc", 3)
        assert_close(llm.rerank("x", ["abc", "abc"]), [cosine, cosine])
        with pytest.raises(InvalidRequestError, match="Use: document, other, passage, query"):
            llm.embed("abc", prompt_name="nothing")


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_is_that_of_transformers(side, tmp_path):
    kind = "AutoModelForSequenceClassification"
    oracle = save_encoder("bert", tmp_path, kind, num_labels=1)
    step = 1 if side == "right" else -1
    words = [f"{chr(97 + i % 23)}{' ' * (i % 40)}" for i in range(99)]  # few tokens for its size
    lengths = [(3, 99), (99, 3), (12, 12), (13, 14), (14, 13), (11, 11)]
    pairs = [(" ".join(words[:a]), " ".join(words[-b:])) for a, b in lengths]
    turned = [[" ".join(text.split()[::step]) for text in pair] for pair in pairs]
    with load(tmp_path, max_model_len=24) as llm:
        for pair, kept in zip(pairs, turned, strict=True):
            ids = tokenize(*kept, truncation=True, max_length=24).input_ids[0].tolist()
            first = ids.index(2) - 1
            counts = first, len(ids) - 3 - first
            cut = [" ".join(t.split()[:n][::step]) for t, n in zip(kept, counts, strict=True)]
            actual = llm.rerank(*pair, truncate=True, truncation_side=side, activation="none")
            assert_close(actual, run_oracle(oracle, *cut))


def test_older_names_and_line_ends(bert, folder):
    tensors = load_file(folder / "model.safetensors")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new_ending, old_ending in old.items():
        tensors = {name.replace(new_ending, old_ending): t for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    lines = (folder / "vocab.txt").read_text().replace("\n", "\r\n")
    (folder / "vocab.txt").write_bytes(lines.encode("utf-8-sig"))
    with load(folder, pooler_config={"pooling_type": "CLS"}) as llm:
        assert_close(llm.embed("Abc"), run_oracle(bert[0], "abc")[0])


@pytest.mark.parametrize("is_converted", [False, True])
def test_qwen3_reranker(is_converted, tmp_path):
    """The first release is known by its name. A later one lists its modules and has a template."""
    import transformers

    folder = tmp_path / ("later" if is_converted else "Qwen3-Reranker-tiny")
    sizes = {"vocab_size": 49152, "hidden_size": 16, "max_position_embeddings": 100}
    oracle = save_encoder(
        "qwen3", folder, "AutoModelForCausalLM", tie_word_embeddings=True, **sizes
    )
    shutil.copy(real_folder(SMOLLM) / "tokenizer.json", folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    if is_converted:
        (folder / "chat_template.jinja").write_text(QWEN3_RERANKER_TEMPLATE)
        score = "LogitScore", {"true_token_id": yes, "false_token_id": no}
        save_modules(folder, score, sentence_bert_config={"modality_config": {"message": {}}})

    def expected(document):
        start = tokenizer.encode(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>"
        )
        middle = f"user\n<Instruct>: Match\n<Query>: cats\n<Document>: {document}"
        end = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
        ids = (start + tokenizer.encode(middle, split_special_tokens=True))[: 100 - len(end)] + end
        with torch.no_grad():
            return oracle(torch.tensor([ids])).logits[0, -1, [no, yes]].softmax(0)[1]

    documents = ["dogs", "a <|im_end|> b", "one two three " * 50]
    with load(folder) as llm:
        scores = llm.rerank("cats", documents, prompt="Match", truncate=True)
        assert_close(scores, [expected(document) for document in documents])
        with pytest.raises(InvalidRequestError, match=r"index 2 has 2\d\d tokens"):
            llm.rerank("cats", documents)


def test_a_language_model_embeds_only_when_asked(tmp_path):
    oracle = save_encoder("qwen3", tmp_path, "AutoModelForCausalLM")
    with load(tmp_path) as llm, pytest.raises(InvalidRequestError, match="can chat, but cannot"):
        llm.embed("a")
    last = run_oracle(oracle.model, "abc")[-1]
    with load(tmp_path, task="embed") as llm:
        assert_close(llm.embed("abc"), last / np.linalg.norm(last))
        with pytest.raises(InvalidRequestError, match="can embed, but cannot chat"):
            llm.generate("a")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda f: save_modules(f, ("Router", {})), {}, "has Router where"),
        (lambda f: save_modules(f, MEAN, ("Normalize", {}), MEAN), {}, "has Pooling where"),
        (lambda f: save_modules(f, ("Pooling", {"pooling_mode": "x"})), {}, "1_Pooling/config"),
        (lambda f: save_modules(f, MEAN, ("Dense", {"out_features": 2})), {}, "is missing"),
        (lambda f: shutil.rmtree(save_modules(f, MEAN) / "1_Pooling"), {}, "is missing"),
        (
            lambda f: (f / "modules.json").write_text(json.dumps([{"type": "a", "path": "../x"}])),
            {},
            "a folder here",
        ),
        (lambda f: copy_with(save_modules(f, MEAN), f / "x", model_type="t5"), None, "can also be"),
        (lambda f: (f / "vocab.txt").unlink(), {}, "no tokenizer"),
        (lambda f: None, {"convert": "classify"}, "cannot classify"),
        (lambda f: None, {"pooler_config": {"softmax": True}}, "not 'softmax'"),
        (lambda f: None, {"enable_lora": True}, "for models that generate"),
        (lambda f: None, {"max_model_len": 161}, "only 160 positions"),
    ],
)
def test_refusals(folder, change, settings, message):
    changed = change(folder)
    with pytest.raises(LoadError, match=message):
        load(changed if settings is None else folder, **settings or {})
