"""Sources that give only text, best_of, and the combinations of search parameters."""

import pytest

from tests.support.scripted_text import END, ScriptedModel, splits_of
from tokenmill import InvalidRequestError, SamplingParams
from tokenmill.core.events import Delta, Usage, fold
from tokenmill.core.jobs import Generated, GeneratedText, Score
from tokenmill.core.request import Text


def usage_of(events):
    usage = Usage()
    for event in events:
        usage.count(event)
    return usage


def test_a_stop_string_ends_a_text_only_reply_and_cancels_it():
    for pieces in splits_of("one, two, three"):
        model = ScriptedModel()
        choice = model.reply_in_pieces(model.prepare(Text("a"), stop=", th"), pieces)
        assert (choice.text, choice.finished.stop_reason) == ("one, two", ", th")
        assert model.source.cancelled == [0]


@pytest.mark.parametrize(("skips", "expected"), [(True, "ab"), (False, "a<s>b")])
def test_spelled_special_tokens_are_treated_as_tokens(skips, expected):
    model = ScriptedModel()
    prepared = model.prepare(Text("a"), skip_special_tokens=skips)
    updates = [GeneratedText(0, "a<s>", 2, None), GeneratedText(0, f"b{END}", 5, "stop_id")]
    events = model.events(prepared, updates)
    assert fold(events)[0].choices[0].text == expected
    assert usage_of(events).num_completion_tokens == 7
    assert [event.is_last for event in events if isinstance(event, Delta)] == [False, True]


@pytest.mark.parametrize(("length_penalty", "best"), [(1, ["ccc", "b"]), (0, ["b", "ccc"])])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_best_of_returns_the_likeliest_samples_and_counts_all(length_penalty, best, logprobs):
    model = ScriptedModel()
    params = {"n": 2, "best_of": 3, "length_penalty": length_penalty, "logprobs": logprobs}
    prepared = model.prepare(Text("a"), **params)
    assert (len(prepared.job.generated_ids), prepared.job.num_logprobs) == (3, 0)
    updates = [
        Generated(i, model.ids_of(text)[:-1], [Score(logprob, 1, [], [])] * len(text), "length")
        for i, (text, logprob) in enumerate([("aa", -3), ("b", -2), ("ccc", -1)])
    ]
    events = model.events(prepared, updates)
    choices = fold(events)[0].choices
    assert [(choice.finished.choice, choice.text) for choice in choices] == list(enumerate(best))
    assert (choices[0].tokens[0].score is None) == (logprobs is None)
    assert usage_of(events).num_completion_tokens == 6


def test_a_bad_word_is_banned_with_and_without_a_space():
    model = ScriptedModel()
    banned = model.prepare(Text("a"), bad_words=["no"]).job.sampling.banned_sequences
    assert list(map(model.tokenizer.decode, banned)) == ["no", " no"]


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"use_beam_search": True, "top_k": 5}, "top_k"),
        ({"use_beam_search": True, "stop": "a"}, "stop"),
        ({"use_beam_search": True, "early_stopping": "soon"}, "early_stopping"),
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": [""]}, "bad_words"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs"),
    ],
)
def test_what_would_be_ignored_is_refused(params, field):
    with pytest.raises(InvalidRequestError, match=field) as raised:
        SamplingParams(**params)
    assert raised.value.field == field
