"""Constraints in the engine, on the scripted backend, whose ids are the letters "abcxyz"."""

import contextlib
import re
from unittest.mock import Mock

import numpy as np
import pytest
import tokenizers

from tests.support.harness import END_ID, GRAMMARS, LETTERS, Harness, constraint
from tests.support.scripted_backend import NUM_SAMPLED_IDS
from tokenmill.core.errors import GenerationError, InvalidRequestError
from tokenmill.core.grammar_cost import compile_costs
from tokenmill.engine.drafts import LookupDrafter, NoDrafts
from tokenmill.engine.grammar import compiled
from tokenmill.engine.grammar.compiler import MAX_GRAMMAR_LENGTH, GrammarCompiler
from tokenmill.pipeline.tokenizer import Tokenizer

STOP_AT_END = frozenset({END_ID})


def replies(grammar, drafter=NoDrafts, **options):
    harness = Harness(drafter=drafter)
    options = {"max_tokens": 60, "n": 3, "stop_ids": STOP_AT_END} | options
    group = harness.submit([0, 1, 2] * 2, constraint=constraint(grammar), **options)
    harness.finish()
    choices = range(len(group.job.generated_ids))
    return [(LETTERS.decode(harness.output(group, c)), *harness.endings(group, c)) for c in choices]


@pytest.mark.parametrize(
    ("grammar", "options", "pattern"),
    [
        ("start: /x[ab]{3,9}zy/", {}, "x[ab]{3,9}zy<end>"),
        ('start: ""', {}, "<end>"),
        ('start: "x" <[6]> "y"', {}, "x<end>y<end>"),
        ("start: /a{1,9}/", {}, "a{1,3}<end>"),
        # The grammar outranks all of these, which still count where it leaves a choice.
        ("start: /a{1,9}/", {"min_tokens": 5}, "a{5,8}<end>"),
        ("start: /a{1,9}/", {"min_tokens": 20}, "a{9}<end>"),
        ("start: /a{1,9}/", {"stop_ids": frozenset()}, "a{9}<end>"),
        ("start: /ab[abc]{9}/", {"banned_sequences": [[0, 1], [2]]}, "abb*a*<end>"),
        ("start: /xy[abc]*/", {"stop_ids": frozenset({2, 3})}, "xy[ab]*[cx]"),
    ],
)
@pytest.mark.parametrize("drafter", [NoDrafts, LookupDrafter])
def test_a_reply_ends_only_where_the_grammar_may(grammar, options, pattern, drafter):
    for text, ending in replies(grammar, drafter, **options):
        assert re.fullmatch(pattern, text) and ending == "stop_id"


def test_a_stop_id_at_the_token_limit_is_no_ending_unless_the_grammar_agrees():
    assert replies('start: "xy"', n=1, max_tokens=1, stop_ids=frozenset({3})) == [("x", "length")]


def test_a_job_resumes_from_every_point_of_its_reply():
    grammar = 'start: /[abc]{4}/ "zzy" /[ax]{1,3}/'
    ((whole, _),) = replies(grammar, n=1)
    token_ids = [*LETTERS.encode(whole, False), END_ID]
    starts = [token_ids[:length] for length in range(len(token_ids) + 1)]
    rests = [replies(grammar, generated_ids=[start])[0] for start in starts]
    assert rests == [(LETTERS.decode(token_ids[len(start) :]), "stop_id") for start in starts]


@pytest.mark.parametrize("num_jobs", [1, 8])
def test_forced_tokens_take_one_step_even_in_a_crowd(num_jobs):
    harness = Harness(drafter=LookupDrafter, max_step_tokens=200)
    groups = [
        harness.submit([i], max_tokens=20, constraint=constraint('start: "xyzzyxxyzzyxabcc"'))
        for i in range(num_jobs)
    ]
    harness.finish()
    assert {LETTERS.decode(harness.output(group)) for group in groups} == {"xyzzyxxyzzyxabcc<end>"}
    assert len(harness.backend.steps) == 1


def test_a_grammar_that_cannot_take_tokens_back_gets_no_drafts():
    grammar = 'start: body "zz"\nbody[max_tokens=30]: /[abc]*/'
    assert replies(grammar, LookupDrafter, n=1) == replies(grammar, n=1)
    assert replies(grammar, n=1)[0][0].endswith("zz<end>")


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("ab ab", ["ab", "▁ab"]),  # not as the tokenizer starts a text, with a space
        ("ab</s>", [f"<0x{byte:02X}>" for byte in b"ab</s>"]),  # and not with a special token
    ],
)
def test_forced_tokens_spell_the_text_exactly_in_a_sentencepiece_vocabulary(text, spellings):
    pieces = ["▁", "a", "b", "ab", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256)), "</s>"]
    ids = {piece: id for id, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(ids, [("a", "b"), ("▁", "ab")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    )
    backend.add_special_tokens(["</s>"])
    compiler = GrammarCompiler(Tokenizer(backend, {}), len(pieces) + 9)
    matcher = compiler.start(constraint(f'start: "{text}" <[0]>', ids["</s>"]), frozenset())
    assert [pieces[id] for id in matcher.forced_ids[:-1]] == spellings


def test_a_dead_end_fails_only_its_own_job():
    harness = Harness()
    doomed = harness.submit([1], constraint=constraint("start: /[ab]/ NONE\nNONE: /a/ & /b/"))
    bystander = harness.submit([1], constraint=constraint("start: /[ab]/"))
    harness.finish()
    error = harness.updates[doomed][-1]
    assert isinstance(error, GenerationError) and "no text can satisfy it" in str(error)
    assert harness.endings(bystander) == ["stop_id"]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: (", "Expected token"),
        ("start: missing", "missing"),
        ("start: NONE\nNONE: /a/ & /b/", "no text can satisfy it"),
        ('start: "xy" NONE\nNONE: /a/ & /b/', "no text can satisfy it"),
        ('start: "a" start', "Too many items"),
        ('start: %json {"type": "integer", "minimum": 3, "maximum": 1}', "Unsatisfiable"),
        ('start: %json {"$ref": "other.json"}', "does not fetch"),
        ('start: "\ud800"', "not JSON serializable"),
        pytest.param("start: " + "(" * 5000 + '"a"' + ")" * 5000, "too deeply", id="deep"),
        pytest.param(f'start: "{"a" * MAX_GRAMMAR_LENGTH}"', "the limit is", id="long"),
    ],
)
def test_a_faulty_grammar_is_refused_by_name(grammar, cause):
    with pytest.raises(InvalidRequestError, match=f"^guided_grammar .*{cause}") as caught:
        GrammarCompiler(LETTERS, NUM_SAMPLED_IDS).check(constraint(grammar))
    assert caught.value.field == "guided_grammar"
    assert len(str(caught.value)) <= 400


def test_a_model_without_a_tokenizer_refuses_grammars():
    with pytest.raises(InvalidRequestError, match="--tokenizer"):
        GrammarCompiler(None, NUM_SAMPLED_IDS).check(constraint('start: "a"'))


@pytest.fixture
def compile_spy(monkeypatch):
    spy = Mock(wraps=compiled.CompiledGrammar)
    monkeypatch.setattr("tokenmill.engine.grammar.compiler.CompiledGrammar", spy)
    return spy


def test_the_cache_evicts_by_size_and_a_checked_grammar_lasts_as_long_as_its_job(
    compile_spy, monkeypatch
):
    monkeypatch.setattr(compiled, "_LEXER_BYTES_PER_S", 0)
    long = [constraint(f"start: /a{{{count}}}/ //{'.' * 5000}") for count in range(5)]
    compiler = GrammarCompiler(LETTERS, NUM_SAMPLED_IDS, 5 * compile_costs(5000)[0].kept_bytes // 2)
    for each in [*long, constraint(long[-1].grammar), constraint(long[-2].grammar)]:
        compiler.check(each)
    compiler.start(long[0], STOP_AT_END)
    assert compile_spy.call_count == 5
    compiler.check(constraint(long[0].grammar))
    assert compile_spy.call_count == 6
    del long, each
    assert not compiler._pinned


def test_a_short_grammar_that_expands_is_charged_in_full_before_it_does(monkeypatch):
    charges = Mock(return_value=contextlib.nullcontext())
    monkeypatch.setattr("tokenmill.engine.grammar.compiler.scratch", charges)
    compiler = GrammarCompiler(LETTERS, NUM_SAMPLED_IDS)
    compiler.check(constraint('start: "a"'))  # which indexes the vocabulary
    for depth, num_tries in [(3, 1), (22, 2)]:
        doubling = "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(depth))
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: T0\n{doubling}T{depth}: "a"'
        charges.reset_mock()
        compiler.check(constraint(grammar))
        expected = [cost.scratch_bytes for cost in compile_costs(len(grammar))[:num_tries]]
        assert [call.args[0] for call in charges.call_args_list] == expected


def test_a_cached_grammar_counts_for_more_as_its_lexer_grows():
    compiler, counted = GrammarCompiler(LETTERS, NUM_SAMPLED_IDS), constraint("start: /[ab]{999}/")
    matcher = compiler.start(counted, STOP_AT_END)
    before_bytes = compiler._cache[counted.grammar].max_bytes
    for _ in range(900):
        matcher.advance([0])
    assert compiler._cache[counted.grammar].max_bytes > before_bytes + 900 * 400


def allowed_by(matcher):
    mask = np.zeros(matcher.num_mask_words, np.uint32)
    matcher.fill_mask(mask, may_stop=True, banned_ids=())
    return LETTERS.decode(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")))


def test_forks_never_disturb_each_other():
    first = GRAMMARS.start(constraint("start: /z(ax+|by+)/"), STOP_AT_END)
    first.advance([5])
    second, third = first.fork(), first.fork()
    first.advance([0])
    second.advance([1])
    assert list(map(allowed_by, [first, second, third])) == ["x", "y", "ab"]


def test_a_lexer_that_runs_out_of_states_fails_only_the_reply_that_needs_them(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_LEXER_STATES", 256)
    compiler = GrammarCompiler(LETTERS, NUM_SAMPLED_IDS)
    # Each mask makes four states, of which a reply uses one.
    counted = "start: /([abc]|xa|yb|zc){1,3000}/"
    long, short = (compiler.start(constraint(counted), STOP_AT_END) for _ in range(2))
    for length in range(1, 300):
        long.advance([0])
        if long.error:
            break
        assert allowed_by(long) == "abcxyz<end>"
        if length % 10 == 0:
            short.try_draft(4)
            short.advance([3])
            assert allowed_by(short) == "a"
            short.advance([0])
    assert length > 200 and "too many states" in long.error
    late = compiler.start(constraint(counted), STOP_AT_END)
    late.advance([4])
    assert allowed_by(late) == "b"
