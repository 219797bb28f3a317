"""Chat, streams, beams and scores, through `LLM` and `AsyncLLM`."""

import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from tests.support.scoring import our_scores, random_ids
from tokenmill import (
    LLM,
    AsyncLLM,
    BeamSearchParams,
    InvalidRequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from tokenmill.engine.core import EngineCore

GREEDY = SamplingParams(temperature=0, max_tokens=4)
SEEDED = SamplingParams(seed=3, n=2, max_tokens=9, logprobs=1, ignore_eos=True)
ENDLESS = SamplingParams(n=50, max_tokens=600, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello!"}]
SWITCH = {
    "type": "function",
    "function": {
        "name": "switch",
        "parameters": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}},
            "required": ["on"],
            "additionalProperties": False,
        },
    },
}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), threads=1) as llm:
        yield llm


@pytest.fixture
def cancelled(monkeypatch):
    """Set once the engine has dropped a whole job that was still running."""
    event, cancel = threading.Event(), EngineCore.cancel

    def watch(core, task, choice=None):
        was_running = bool(task.sequences)
        cancel(core, task, choice)
        if was_running and choice is None:
            event.set()

    monkeypatch.setattr(EngineCore, "cancel", watch)
    return event


def test_chat_is_generate_on_what_the_tokenizer_renders(smollm):
    tokenizer = smollm.get_tokenizer()
    text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    (expected,) = smollm.generate(text, GREEDY)
    assert tokenizer(text).input_ids == expected.prompt_token_ids
    assert tokenizer.decode(expected.outputs[0].token_ids) == expected.outputs[0].text
    assert tokenizer.eos_token_id == 2

    begun = [*HELLO, {"role": "assistant", "content": "One, two, three,"}]
    results = smollm.chat(HELLO, GREEDY) + smollm.chat([HELLO, HELLO], [GREEDY] * 2)
    assert [result.outputs for result in results] == [expected.outputs] * 3
    assert smollm.chat(begun, GREEDY, continue_final_message=True)[0].outputs[0].text[:5] == " four"


def test_a_forced_call_is_the_same_whole_and_streamed(smollm):
    params, options = replace(GREEDY, max_tokens=60), {"tools": [SWITCH], "tool_choice": SWITCH}
    (output,) = smollm.chat(HELLO, params, **options)[0].outputs
    *_, last = smollm.stream_chat(HELLO, params, **options)
    for each in (output, last):
        (call,) = each.tool_calls
        assert (each.text, each.finish_reason, call.name) == ("", "tool_calls", "switch")
        assert json.loads(call.arguments) in ({"on": True}, {"on": False})


def test_structured_outputs(smollm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["Yea", "Nay"]))
    assert smollm.generate("Well?", params)[0].outputs[0].text in ("Yea", "Nay")


def test_a_stream_adds_up_to_the_whole_reply(smollm):
    pieces = list(smollm.stream("Once", SEEDED))
    for whole in smollm.generate("Once", SEEDED)[0].outputs:
        *own, last = [piece for piece in pieces if piece.index == whole.index]
        assert len(own) > 1 and not any(piece.finish_reason for piece in own)
        assert whole == replace(
            last,
            text="".join(piece.text for piece in own),
            token_ids=[id for piece in own for id in piece.token_ids],
            logprobs=[position for piece in own for position in piece.logprobs],
        )


def test_dropping_a_stream_cancels_it(llm, cancelled):
    next(llm.stream([5], ENDLESS))
    assert cancelled.wait(60)


def test_beams_come_best_first_with_their_prompt(smollm):
    (result,) = smollm.beam_search([{"prompt": "One, two,"}], BeamSearchParams(3, 2))
    totals = [beam.cum_logprob for beam in result.sequences]
    assert len(set(totals)) == 3 and totals == sorted(totals, reverse=True)
    best = result.sequences[0]
    assert best.text == "One, two, three,"
    assert smollm.score([best.tokens[:-2]], [best.tokens[-2:]])[0].cumulative_logprob == totals[0]


def test_scores_of_continuations(smollm):
    right, wrong, spanning = smollm.score("One, two, three,", [" four", " yellow hat", "..."])
    assert right.is_greedy and not wrong.is_greedy and len(wrong.logprobs) == 2
    (whole,) = smollm.score("One, two, three, yellow hat")
    assert (whole.token_ids[-2:], whole.logprobs[-2:]) == (wrong.token_ids, wrong.logprobs)
    assert smollm.get_tokenizer().decode(spanning.token_ids) == ",..."
    with pytest.raises(InvalidRequestError, match="one whole token"):
        smollm.score("", "Hello")


def test_a_score_of_ids_is_that_of_prompt_logprobs(llm):
    token_ids = random_ids(20)
    assert llm.score(token_ids)[0].logprobs == our_scores(llm, token_ids).tolist()


def test_a_long_batch_keeps_its_order_and_shows_progress(tiny, monkeypatch, capsys):
    llm = LLM(tiny("llama"), threads=1, max_num_seqs=2)
    prompts = [[id] for id in range(3, 23)]
    params = [replace(SEEDED, n=1, max_tokens=20 - i) for i in range(20)]
    monkeypatch.setattr("tokenmill.llm.progress._QUIET_SECONDS", 0)
    llm.generate(prompts, params, use_tqdm=False)
    assert "replies" not in capsys.readouterr().err
    results = llm.generate(prompts, params)
    assert "20/20 replies" in capsys.readouterr().err
    assert [int(result.request_id) for result in results] == list(range(20, 40))
    assert [result.prompt_token_ids for result in results] == prompts
    assert [len(result.outputs[0].token_ids) for result in results] == list(range(20, 0, -1))


def test_a_bad_prompt_in_a_batch_is_pointed_out(llm):
    with pytest.raises(InvalidRequestError) as refusal:
        llm.generate([[5], [5], [10**6]])
    assert refusal.value.__notes__ == ["It is the prompt at index 2."]


def test_ctrl_c_cancels_the_batch_and_leaves_the_model_usable(tiny):
    script = f"""
import signal, threading, tokenmill
from tokenmill.llm.progress import Progress
llm = tokenmill.LLM({str(tiny("llama"))!r}, threads=1, max_num_seqs=4)
is_under_way, main_thread = threading.Event(), threading.get_ident()
Progress.count = lambda progress, event: is_under_way.set() or event
def press_ctrl_c():
    is_under_way.wait()
    signal.pthread_kill(main_thread, signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=press_ctrl_c).start()
try:
    llm.generate([[5]] * 9, tokenmill.SamplingParams(n=128, max_tokens=690, ignore_eos=True))
except KeyboardInterrupt:
    print(len(llm.generate([5])), not llm._executor.model.source._core.scheduler.waiting)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "1 True\n"), result.stderr


def test_the_asynchronous_twin_gives_the_same(tiny, llm):
    prompt, beams = random_ids(6), BeamSearchParams(beam_width=2, max_tokens=5)

    async def collect(pieces):
        return [id async for piece in pieces if piece.index == 1 for id in piece.token_ids]

    async def main():
        async with AsyncLLM(tiny("llama"), threads=1) as twin:
            return await asyncio.gather(
                twin.generate(prompt, SEEDED),
                collect(twin.stream(prompt, SEEDED)),
                twin.beam_search(prompt, beams),
                twin.score(prompt),
            )

    (result,), streamed_ids, found, scores = asyncio.run(main())
    assert result.outputs == llm.generate(prompt, SEEDED)[0].outputs
    assert streamed_ids == result.outputs[1].token_ids
    assert (found, scores) == (llm.beam_search(prompt, beams), llm.score(prompt))


def test_the_loop_runs_beside_a_request_and_can_cancel_it(tiny, cancelled):
    async def main():
        async with AsyncLLM(tiny("llama"), threads=1) as twin:
            endless = asyncio.create_task(twin.generate([5], ENDLESS))
            for _ in range(3):
                await twin.generate([6], GREEDY)
            assert not endless.done()
            endless.cancel()
            assert await asyncio.to_thread(cancelled.wait, 60)

    asyncio.run(main())


def test_a_crowd_of_streams_on_a_busy_loop_gets_joined_pieces_and_the_same_tokens(tiny, llm):
    prompts = [random_ids(4, seed=seed) for seed in range(40)]
    params = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=0)

    async def main():
        async with AsyncLLM(tiny("llama"), threads=1) as twin:
            source = twin._executor.model.source
            held, submit = [], source.submit
            source.submit = lambda job, deliver: submit(job, lambda u: held.append((deliver, u)))

            async def read(prompt):
                return [piece async for piece in twin.stream(prompt, params)]

            streams = asyncio.gather(*map(read, prompts))
            while sum(bool(getattr(u, "ended_by", None)) for _, u in held) < len(prompts):
                await asyncio.sleep(0.01)
            for deliver, update in held:  # all at once, as if the loop had been busy
                deliver(update)
            return await streams

    streams = asyncio.run(asyncio.wait_for(main(), 60))
    assert any(len(pieces[0].token_ids) == 12 for pieces in streams)  # those that woke first
    for pieces, whole in zip(streams, llm.generate(prompts, params), strict=True):
        assert [id for piece in pieces for id in piece.token_ids] == whole.outputs[0].token_ids
        assert pieces[-1].cumulative_logprob == whole.outputs[0].cumulative_logprob
