"""A template that multiplies its input is stopped by the request's budget."""

import tracemalloc

import pytest

from tests.support.scripted_text import CHATML, ScriptedModel
from tokenmill import InvalidRequestError
from tokenmill.core.budget import RequestBudget, current_budget
from tokenmill.core.memory_pool import MemoryPool
from tokenmill.core.request import Chat, Message
from tokenmill.core.workers import Workers
from tokenmill.pipeline.input.jinja import compile_template

MAX_BYTES = 4 * 2**20
VARIABLES = {"items": range(100_000), "few": range(300), "text": "x\n" * 20_000, "count": 10**10}


@pytest.fixture
def budget():
    budget = RequestBudget(MemoryPool(2**30), Workers(), MAX_BYTES)
    token = current_budget.set(budget)
    yield budget
    current_budget.reset(token)


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in few %}{{ text }}{% endfor %}",
        "{% macro f() %}{% for _ in few %}{{ text }}{% endfor %}{% endmacro %}{{ f() | length }}",
        "{% set n = namespace(s='') %}{% for _ in few %}{% set n.s = n.s + text %}{% endfor %}",
        "{% set n = namespace(s='') %}{% for _ in few %}{% set n.s = n.s ~ text %}{% endfor %}",
        "{% for _ in few %}{% for _ in items %}{% endfor %}{% endfor %}",
        "{% for _ in few %}{{ few | selectattr('imag') | list }}{% endfor %}",
        "{{ ' ' * count }}",
        "{{ text | indent(1000) }}",
        "{{ [1] | tojson(indent=count) }}",
        "{{ [[[[few | list]]]] | tojson(indent=10000) }}",
    ],
    ids=lambda source: source[-45:],
)
def test_it_is_refused_before_it_takes_the_memory(budget, source):
    render = compile_template(source)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match=r"the chat template.*--max-request-memory"):
            render(**VARIABLES)
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def test_the_refusal_keeps_its_code_and_an_ordinary_chat_passes(budget):
    model = ScriptedModel(CHATML.replace("m.content", "m.content ~ note"))
    messages = [Message("user", "Hello.")] * 100
    assert model.render(Chat(messages, template_kwargs={"note": "!"})).count("Hello.!") == 100
    for chat in (
        Chat(messages, template_kwargs={"note": "!" * 10_000}),
        Chat([Message("user", "<s>" * 20_000)]),
    ):
        with pytest.raises(InvalidRequestError, match=r"the chat template|control tokens") as error:
            model.render(chat)
        assert error.value.code == "request_too_large"


def test_a_client_that_hangs_up_stops_the_template(budget):
    turns = []

    def turn():
        turns.append(budget.close())

    render = compile_template("{% for _ in few %}{{ turn() }}{{ text }}{% endfor %}")
    with pytest.raises(BaseException) as interruption:
        render(**VARIABLES, turn=turn)
    assert not isinstance(interruption.value, Exception) and len(turns) == 1
