"""The unmodified client against a real server with real weights."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from tests.support.checkpoints import SMOLLM, real_folder

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
IM_START, IM_END = 1, 2


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def force(tokenizer):
    """A bias that makes the model say one token, over and over."""

    def force(text):
        (token_id,) = tokenizer.encode(text)
        return {"logit_bias": {token_id: 100}}

    return force


def chat(server, messages=QUESTION, **options):
    """The whole reply, after checking that the streamed one equals it."""
    arguments = {"model": SMOLLM, "messages": messages, "extra_body": {"temperature": 0} | options}
    whole = server.client.chat.completions.create(**arguments)
    with server.client.chat.completions.stream(
        **arguments, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
        if all(choice.finish_reason == "stop" for choice in whole.choices):  # else it raises
            streamed = stream.get_final_completion()
    endings = {c.index: c.stop_reason for chunk in chunks for c in chunk.choices if c.finish_reason}
    assert endings == {choice.index: choice.stop_reason for choice in whole.choices}

    def essence(reply):
        choices = [
            (c.index, c.message.role, c.message.content, c.finish_reason, c.logprobs)
            for c in reply.choices
        ]
        return choices, reply.usage.model_dump(exclude={"prompt_tokens_details"})

    assert essence(streamed) == essence(whole)
    return whole


def complete(server, prompt="Once upon a time", **options):
    """Likewise."""
    arguments = {"model": SMOLLM, "prompt": prompt, "extra_body": {"temperature": 0} | options}
    whole = server.client.completions.create(**arguments)
    *chunks, last = server.client.completions.create(
        **arguments, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[-1].stop_reason == choice.stop_reason
        for name, values in choice.logprobs or ():
            assert [value for c in own for value in getattr(c.logprobs, name)] == values
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    return whole


def test_a_chat_answers_and_stops(server, tokenizer):
    reply = chat(server)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(tokenizer.encode(choice.message.content)) + 1
    assert chat(server).usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_seeded_choices_differ_and_repeat(server):
    options = {"n": 3, "temperature": 1.5, "max_completion_tokens": 8, "max_tokens": 1}
    replies = [chat(server, seed=seed, logprobs=True, top_logprobs=2, **options) for seed in (0, 1)]
    assert len({c.message.content for reply in replies for c in reply.choices}) == 6
    assert replies[0].usage.completion_tokens == 24
    assert all(len(t.top_logprobs) == 2 for t in replies[0].choices[2].logprobs.content)
    unseeded = [server.complete(prompt="A", temperature=2)["choices"] for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_content_forms_and_continuing(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert chat(server, parts).choices == chat(server).choices
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Paris"},
    ]
    assert chat(server, history, max_tokens=1).usage.completion_tokens == 1
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    options = {"continue_final_message": True, "max_tokens": 1}
    assert chat(server, begun, **options).choices[0].message.content == " Paris"
    assert chat(server, begun, echo=True, **options).choices[0].message.content.endswith("is Paris")


def test_logprobs_carry_true_bytes_and_no_character_is_split(server, tokenizer):
    first, second = tokenizer.convert_tokens_to_ids(["Ã", "©"])  # the two bytes of é
    options = {"logit_bias": {first: 100, second: 100}, "temperature": 2, "seed": 3}
    (choice,) = chat(server, max_tokens=40, logprobs=True, frequency_penalty=2, **options).choices
    content = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert set(content) == {0xC3, 0xA9} and "é" in choice.message.content
    assert choice.message.content == content.decode(errors="replace")


@pytest.mark.parametrize(
    ("options", "text", "finish_reason", "stop_reason", "num_tokens"),
    [
        ({}, " cat cat cat cat", "length", None, 4),
        ({"stop": "t c"}, " ca", "stop", "t c", 2),
        ({"stop": ["at", "ca"]}, " ", "stop", "ca", 1),
        ({"stop": "t c", "include_stop_str_in_output": True}, " cat c", "stop", "t c", 2),
        ({"stop": " cat cat cat cat!"}, " cat cat cat cat", "length", None, 4),
        ({"stop": "cat", "min_tokens": 3}, " cat cat ", "stop", "cat", 3),
        ({"stop": "t cat cat cat"}, " ca", "stop", "t cat cat cat", 4),
    ],
)
def test_stop_strings(server, force, options, text, finish_reason, stop_reason, num_tokens):
    reply = complete(server, max_tokens=4, logprobs=0, **force(" cat"), **options)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (
        text,
        finish_reason,
        stop_reason,
    )
    assert reply.usage.completion_tokens == len(choice.logprobs.tokens) == num_tokens


def test_stop_ids_and_the_end_of_text(server, force):
    def outcome(token, **options):
        reply = complete(server, max_tokens=3, **force(token), **options)
        (choice,) = reply.choices
        return choice.text, choice.finish_reason, choice.stop_reason, reply.usage.completion_tokens

    (cat,) = force(" cat")["logit_bias"]
    shown = {"skip_special_tokens": False}
    end = "<|im_end|>"
    assert outcome(" cat", stop_token_ids=[cat]) == (" cat", "stop", cat, 1)
    assert outcome("<|im_start|>", stop_token_ids=[IM_START], **shown) == ("", "stop", IM_START, 1)
    assert outcome(end, **shown) == ("", "stop", None, 1)
    assert outcome(end, include_stop_str_in_output=True, **shown) == (end, "stop", None, 1)
    assert outcome(end, min_tokens=2)[1:] == ("stop", None, 3)
    assert outcome(end, ignore_eos=True) == ("", "length", None, 3)
    assert outcome(end, ignore_eos=True, **shown)[0] == f"{end} {end} {end}"
    assert outcome(end, ignore_eos=True, spaces_between_special_tokens=False, **shown)[0] == end * 3


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_force_the_likeliest_token(server, option):
    greedy = complete(server, max_tokens=6).choices
    assert complete(server, max_tokens=6, temperature=2, **option).choices == greedy


@pytest.mark.parametrize(
    "option", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}]
)
def test_each_penalty_changes_a_repetitive_reply(server, option):
    texts = [complete(server, "a b a b a c a", **own).choices[0].text for own in ({}, option)]
    assert texts[0] != texts[1]


def test_every_form_of_prompt(server, tokenizer):
    texts = ["One, two,", "Red, green,"]
    ids = [tokenizer.encode(text) for text in texts]
    options = {"n": 2, "temperature": 1, "seed": 5, "max_tokens": 4}
    singles = [c.text for text in texts for c in complete(server, text, **options).choices]
    for prompt in (texts, ids):
        reply = complete(server, prompt, **options)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(singles))
        assert reply.usage.prompt_tokens == len(ids[0] + ids[1])
    assert [c.text for c in complete(server, ids[0], **options).choices] == singles[:2]
    assert complete(server).usage.completion_tokens == 16


def test_echo_scores_the_prompt_even_when_it_is_cached(server):
    prompt = "Déjà vu: " + "one two three four " * 9
    complete(server, prompt, max_tokens=1)
    (scored,) = complete(server, prompt, echo=True, logprobs=1, max_tokens=0).choices
    assert (scored.text, scored.finish_reason) == (prompt, "length")
    logprobs = scored.logprobs
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert all(value < 0 for value in logprobs.token_logprobs[1:])

    (longer,) = complete(
        server, prompt, echo=True, logprobs=True, top_logprobs=1, max_tokens=2
    ).choices
    more = longer.logprobs
    assert more.token_logprobs[:-2] == logprobs.token_logprobs
    assert more.token_logprobs[-1] == max(more.top_logprobs[-1].values())
    for token, offset in list(zip(more.tokens, more.text_offset, strict=True))[-20:]:
        assert longer.text[offset:].startswith(token)


def test_prompt_logprobs(server, tokenizer):
    ids = tokenizer.encode("The capital of France is Paris")
    positions = complete(server, ids, prompt_logprobs=2, max_tokens=1).choices[0].prompt_logprobs
    assert positions[0] is None and len(positions) == len(ids)
    assert positions[-1][str(ids[-1])]["decoded_token"] == " Paris"
    assert all({1, 2} <= {entry["rank"] for entry in p.values()} for p in positions[1:])
    reply = chat(server, prompt_logprobs=0, max_tokens=1)
    assert [len(p) for p in reply.prompt_logprobs[1:]] == [1] * (reply.usage.prompt_tokens - 1)


def test_the_end_of_the_context(server):
    reply = complete(server, [300] * 510, max_tokens=10**9, ignore_eos=True)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 512)
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*512 tokens") as refusal:
        complete(server, [300] * 600)
    assert refusal.value.code == "context_length_exceeded"
    cut = complete(server, [300] * 600 + [400, 401], truncate_prompt_tokens=2, max_tokens=2)
    assert cut.choices == complete(server, [400, 401], max_tokens=2).choices


def test_a_crowd_of_clients_gets_the_solo_replies(server):
    def ask(seed):
        return server.complete(prompt=f"{seed} reasons", seed=seed, logprobs=2, max_tokens=8)[
            "choices"
        ]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(seed) for seed in range(8)]


def test_the_other_routes(server, tokenizer):
    (info,) = server.client.models.list()
    assert (info.id, info.max_model_len, info.revision) == (SMOLLM, 512, real_folder(SMOLLM).name)
    assert server.client.models.retrieve(SMOLLM) == info
    assert server.get("/health").status_code == 200
    assert server.get("/version").json()["version"][0].isdigit()
    schema = server.get("/openapi.json")
    assert "/v1/chat/completions" in schema.json()["paths"] and '"422"' not in schema.text

    text = "Héllo<|im_end|> 12"
    tokenized = server.post("/tokenize", prompt=text, return_token_strs=True).json()
    ids = tokenizer.encode(text)
    spellings = tokenizer.tokenize(text)
    assert tokenized == {
        "count": len(ids),
        "max_model_len": 512,
        "tokens": ids,
        "token_strs": spellings,
    }
    assert server.post("/detokenize", tokens=ids).json() == {"prompt": text}
    as_chat = server.post("/tokenize", messages=[{"role": "user", "content": text}]).json()
    assert as_chat["tokens"].count(IM_END) == 2  # after the system's turn and the user's


def test_the_order_of_a_chat_stream(server):
    chunks = server.stream("/v1/chat/completions", messages=QUESTION, n=2, max_tokens=2)
    roles = [(c["choices"][0]["index"], c["choices"][0]["delta"].get("role")) for c in chunks]
    assert roles[:2] == [(0, "assistant"), (1, "assistant")]
    assert not any(role for _, role in roles[2:]) and not any("usage" in c for c in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
