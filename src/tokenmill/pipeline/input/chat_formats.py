"""Chat formats for models whose checkpoints have no template, or only code."""
# ruff: noqa: RUF001 (ChatGLM2 writes Chinese colons)

from dataclasses import dataclass


@dataclass(frozen=True)
class ChatFormat:
    source: str  # Jinja
    name: str | None = None  # of a built-in one
    stop_tokens: tuple[str, ...] = ()  # beside the checkpoint's own end tokens
    tool_source: str | None = None  # a template of its own for chats with tools


def _built_in(name: str, source: str, *stop_tokens: str, roles: str = "") -> ChatFormat:
    """The source's lines are joined, so that only its `\\n`s are line ends."""
    known = ["system", "user", "assistant", *roles.split()]
    check = (
        f"{{% for message in messages if message.role not in {known} %}}"
        f"{{{{ raise_exception('The {name} format has no role ' ~ message.role ~ '.') }}}}"
        "{% endfor %}"
    )
    joined = "".join(line.strip() for line in source.splitlines())
    return ChatFormat(check + joined, name, stop_tokens)


# For formats that have one place for system texts: `system` is all of them, and `turns` the rest.
_SEPARATE_SYSTEM = r"""
    {% set system = messages | selectattr('role', '==', 'system') | join('\n\n', 'content') %}
    {% set turns = messages | rejectattr('role', '==', 'system') | list %}
"""

_CHATML = r"""
    {% for message in messages %}
        <|im_start|>{{ message.role ~ '\n' ~ message.content }}<|im_end|>{{ '\n' }}
    {% endfor %}
    {% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}
"""

_QWEN = r"""
    {# tool format: react #}
    {% if messages[0].role != 'system' %}
        {{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}
    {% endif %}
"""

_CHATGLM2 = r"""
    {% set count = namespace(rounds=0) %}
    [gMASK]<sop>{{ system ~ '\n\n' if system }}
    {% for turn in turns %}
        {% if turn.role == 'user' %}
            {% set count.rounds = count.rounds + 1 %}
            [Round {{ count.rounds }}]{{ '\n\n问：' ~ turn.content ~ '\n\n' }}
        {% else %}
            {{ '答：' ~ turn.content ~ '\n\n' }}
        {% endif %}
    {% endfor %}
    {{ '答：' if add_generation_prompt }}
"""

# ChatGLM3 encodes the content apart from the line before it, which puts a space in front.
_GLM_ROLES = r"""
    {# tool format: NAME #}
    [gMASK]<sop>
    {% for message in messages %}
        <|{{ message.role }}|>{{ (message.metadata or '') ~ '\n' }}
        {{ 'GAP' ~ message.content if message.content }}
    {% endfor %}
    {{ '<|assistant|>' if add_generation_prompt }}
"""

_BAICHUAN = r"""
    {{ system }}
    {% for turn in turns %}
        {{ ('USER' if turn.role == 'user' else 'ASSISTANT') ~ turn.content }}
        {{ 'END' if turn.role == 'assistant' }}
    {% endfor %}
    {{ 'ASSISTANT' if add_generation_prompt }}
"""

_XVERSE = r"""
    {{ system ~ '\n\n' if system }}
    {% for turn in turns %}
        {% if turn.role == 'user' %}
            {{ 'Human: ' ~ turn.content ~ '\n\n' }}
        {% else %}
            {{ 'Assistant: ' ~ turn.content }}<|endoftext|>
        {% endif %}
    {% endfor %}
    {{ 'Assistant: ' if add_generation_prompt }}
"""

_LLAMA2 = r"""
    {% for turn in turns %}
        {% if turn.role == 'user' %}
            {% set opening = '<<SYS>>\n' ~ system | trim ~ '\n<</SYS>>\n\n' %}
            {{ bos_token }}[INST] {{ opening if system and loop.first }}
            {{ turn.content | trim }} [/INST]
        {% else %}
            {{ ' ' ~ turn.content | trim ~ ' ' ~ eos_token }}
        {% endif %}
    {% endfor %}
"""

_ALPACA = r"""
    {{ bos_token }}
    {{ system or 'Below is an instruction that describes a task. Write a response that '
        ~ 'appropriately completes the request.' }}
    {% for turn in turns %}
        {% if turn.role == 'user' %}
            {{ '\n\n### Instruction:\n' ~ turn.content }}
        {% else %}
            {{ '\n\n### Response:\n' ~ turn.content ~ eos_token }}
        {% endif %}
    {% endfor %}
    {{ '\n\n### Response:\n' if add_generation_prompt }}
"""

_VICUNA = r"""
    {{ bos_token }}
    {{ system or 'A chat between a curious user and an artificial intelligence assistant. The '
        ~ "assistant gives helpful, detailed, and polite answers to the user's questions." }}
    {{ ' ' }}
    {% for turn in turns %}
        {% if turn.role == 'user' %}
            {{ 'USER: ' ~ turn.content ~ ' ' }}
        {% else %}
            {{ 'ASSISTANT: ' ~ turn.content ~ eos_token }}
        {% endif %}
    {% endfor %}
    {{ 'ASSISTANT:' if add_generation_prompt }}
"""


def _glm(name: str, gap: str, end_token: str) -> ChatFormat:
    source = _GLM_ROLES.replace("NAME", name).replace("GAP", gap)
    return _built_in(name, source, end_token, "<|user|>", "<|observation|>", roles="observation")


def _baichuan(name: str, user: str, assistant: str, end_of_round: str) -> ChatFormat:
    source = _BAICHUAN.replace("USER", user).replace("ASSISTANT", assistant)
    source = _SEPARATE_SYSTEM + source.replace("END", end_of_round)
    return _built_in(name, source, "</s>", user, assistant)


_CHATML_STOPS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_FORMATS = (
    _built_in("alpaca", _SEPARATE_SYSTEM + _ALPACA),
    _baichuan("baichuan", "<reserved_102>", "<reserved_103>", end_of_round="</s>"),
    _baichuan("baichuan2", "<reserved_106>", "<reserved_107>", end_of_round=""),
    _built_in("chatglm2", _SEPARATE_SYSTEM + _CHATGLM2, "</s>"),
    _glm("chatglm3", gap=" ", end_token="</s>"),
    _built_in("chatml", _CHATML, *_CHATML_STOPS, roles="tool"),
    _glm("glm4", gap="", end_token="<|endoftext|>"),
    _built_in("llama2", _SEPARATE_SYSTEM + _LLAMA2),
    _built_in("qwen", _QWEN + _CHATML, *_CHATML_STOPS),
    _built_in("vicuna", _SEPARATE_SYSTEM + _VICUNA),
    _built_in("xverse", _SEPARATE_SYSTEM + _XVERSE, "<|endoftext|>"),
)
CHAT_FORMATS = {str(format.name): format for format in _FORMATS}
# Other programs' names for them.
CHAT_FORMATS |= dict.fromkeys(("chatglm4", "codegeex4"), CHAT_FORMATS["glm4"])
