from benchmarks import soak


def test_a_short_soak(babbler_folder):
    flags = "--seconds 3 --rounds 2 --load-format dummy --kv-cache-memory 256KiB --threads 1"
    outcome = soak.run(["--model", str(babbler_folder), *flags.split()])
    assert not outcome.faults
    assert len(outcome.num_equal) == 9 and outcome.num_hang_ups


def test_replies_are_compared_by_content_and_not_by_framing():
    def content(*pieces):
        frame = b'data: {"id": "%d", "choices": [{"index": 0, "text": "%s", "logprob": %s}]}\n\n'
        return soak.content_of(b"".join(frame % (i, *piece) for i, piece in enumerate(pieces)))

    whole = content((b"ab", b"[-1.5, -0.0]"))
    assert whole == content((b"a", b"[-1.5]"), (b"b", b"[-0.0]"))
    assert content((b"ac", b"[-1.5, -0.0]")) != whole != content((b"ab", b"[-1.5000001, -0.0]"))
