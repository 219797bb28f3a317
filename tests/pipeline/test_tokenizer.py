import re

from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.checkpoints import SMOLLM, real_folder
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.pipeline.output.detokenizer import Detokenizer
from tokenmill.pipeline.output.stop_strings import StopScanner
from tokenmill.pipeline.special_tokens import any_of
from tokenmill.pipeline.tokenizer import Tokenizer

texts = st.lists(st.sampled_from(["the", " ", "\n", "1", "<|im_end|>"]) | st.text(max_size=4)).map(
    "".join
)


@given(text=texts, add_special_tokens=st.booleans())
@example(text="Steps:\n\n1.  2", add_special_tokens=True)
def test_ids_are_those_of_tokenizer_json(tokenizer_pair, text, add_special_tokens):
    ours, theirs = tokenizer_pair
    expected = theirs.encode(text, add_special_tokens=add_special_tokens)
    assert ours.encode(text, add_special_tokens) == expected


def test_smollm2_splits_digits_off_first():
    ours = Tokenizer.load(Checkpoint(real_folder(SMOLLM)))
    assert ours.spellings(ours.encode("\n\n2", False)) == ["ĊĊ", "2"]


@given(st.lists(st.text("ab[", max_size=4)), st.text("ab[", max_size=12))
def test_any_of_finds_the_longest_at_the_first_place(spellings, text):
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    slow_twin = "|".join(map(re.escape, longest_first)) or "(?!)"
    assert any_of(spellings).findall(text) == re.findall(slow_twin, text)


@given(text=texts, skips_special=st.booleans())
@example(text=" naïve 🦙 日本語", skips_special=True)
def test_pieces_join_to_the_whole_decoding(tokenizer_pair, text, skips_special):
    ours, theirs = tokenizer_pair
    first, *rest = ours.encode("the " + text, add_special_tokens=False)
    detokenizer = Detokenizer(ours, skips_special=skips_special, spaces_special=False)
    pieces = [detokenizer.add(token_id) for token_id in rest]
    whole = theirs.decode([first, *rest], skip_special_tokens=skips_special)
    assert "the" + "".join(pieces) == whole
    assert detokenizer.flush() == ""


def test_a_reply_that_ends_inside_a_character_says_so(tokenizer_pair):
    ours, _ = tokenizer_pair
    token_ids = ours.encode("the🦙", add_special_tokens=False)[1:]
    assert b"".join(map(ours.token_bytes, token_ids)) == "🦙".encode()
    detokenizer = Detokenizer(ours, skips_special=True, spaces_special=True)
    assert [detokenizer.add(token_id) for token_id in token_ids[:-1]] == [""] * (len(token_ids) - 1)
    assert detokenizer.flush() == "\ufffd"
    assert ours.token_bytes(10**6) == b""


letters = st.text("abc", max_size=3)


@given(
    pieces=st.lists(letters), stops=st.lists(letters.filter(bool), max_size=3), keeps=st.booleans()
)
@example(pieces=["abc"], stops=["b", "abc"], keeps=False)
def test_stop_strings_against_a_slow_twin(pieces, stops, keeps):
    scanner, sent, text = StopScanner(stops, keeps), "", ""
    for piece in pieces:
        sent, text = sent + scanner.add(piece), text + piece
        if matches := [(text.index(stop), stop) for stop in stops if stop in text]:
            start, stop = min(matches)
            assert (scanner.match, sent) == (stop, text[:start] + stop * keeps)
            return
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        assert (scanner.match, sent) == (None, text[: next(starts, None)])
    assert sent + scanner.flush() == text


def test_a_match_before_stopping_is_allowed_does_not_count_later():
    scanner = StopScanner(["ab", "abcd"], keeps_match=False)
    assert scanner.add("ab", may_stop=False) + scanner.add("x") + scanner.add("ab") == "abx"
