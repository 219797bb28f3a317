"""Small chat templates of our own, each with a real family's markers and its quirks.

They go by the real ones' file names. If $TOKENMILL_TEST_TEMPLATES names a folder that has
NAME.jinja, the tests run on that file instead.
"""
# ruff: noqa: RUF001 (DeepSeek's bars are full-width)

import os
from pathlib import Path


def source_of(name):
    folder = os.environ.get("TOKENMILL_TEST_TEMPLATES")
    if folder and (path := Path(folder, f"{name}.jinja")).exists():
        return path.read_text()
    # Lines are joined, and a pilcrow stands for a line end.
    return "".join(map(str.strip, TEMPLATES[name].splitlines())).replace("¶", r"{{ '\n' }}")


def _fill(source, **parts):
    for name, part in parts.items():
        source = source.replace(f"${name}", part)
    return source


_SPLIT = """
    {% set system = messages[0].content + '' if messages[0].role == 'system' else none %}
    {% set turns = messages[1:] if system is not none else messages %}
    {% set user = namespace(last=-1) %}
    {% for m in turns %}{% if m.role == 'user' %}{% set user.last = loop.index0 %}{% endif %}
    {% endfor %}
"""
_THINKING_IS_OFF = "enable_thinking is defined and not enable_thinking"


def _alternate(counted):
    return _fill(
        """
        {% for m in turns if $counted %}
            {% if (m.role == 'user') != (loop.index is odd) %}
                {{ raise_exception('Turns must alternate.') }}
            {% endif %}
        {% endfor %}
        """,
        counted=counted,
    )


_JSON_CALL = """
    <tool_call>¶{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}¶</tool_call>
"""
_TAGGED_CALL = """
    <tool_call>¶<function={{ f.name }}>¶
    {% for key, value in f.arguments | items %}
        <parameter={{ key }}>¶{{ value | tojson if value is mapping else value }}¶</parameter>¶
    {% endfor %}
    </function>¶</tool_call>
"""
# Only the turns since the user last spoke keep their reasoning.
_THOUGHT = """
    {% if loop.index0 > user.last and ($always or m.reasoning_content) %}
        <think>¶{{ m.reasoning_content }}¶</think>¶¶
    {% endif %}
"""


def _qwen(call, thought="", opening="", checks=""):
    source = """
        {% if system is not none or tools %}
            <|im_start|>system¶{{ system or '' }}
            {% for tool in tools or [] %}¶{{ tool | tojson }}{% endfor %}<|im_end|>¶
        {% endif %}
        {% for m in turns %}
            {% if m.role == 'tool' %}
                <|im_start|>user¶<tool_response>¶{{ m.content + '' }}¶</tool_response>
            {% elif m.role == 'assistant' %}
                <|im_start|>assistant¶$thought{{ m.content + '' }}
                {% for f in m.tool_calls | map(attribute='function') %}
                    {% if m.content or not loop.first %}¶{% endif %}$call
                {% endfor %}
            {% else %}
                <|im_start|>{{ m.role }}¶{{ m.content + '' }}
            {% endif %}
            <|im_end|>¶
        {% endfor %}
        {% if add_generation_prompt %}<|im_start|>assistant¶$opening{% endif %}
    """
    return _SPLIT + checks + _fill(source, call=call, thought=thought, opening=opening)


# It lists the tools, and leaves out the calls.
_LFM2 = """
    {% if system is not none or tools %}
        <|im_start|>system¶{{ system or '' }}
        {% if tools %}¶List of tools: {{ tools | tojson }}{% endif %}<|im_end|>¶
    {% endif %}
    {% for m in turns %}<|im_start|>{{ m.role }}¶{{ m.content + '' }}<|im_end|>¶{% endfor %}
    {% if add_generation_prompt %}<|im_start|>assistant¶{% endif %}
"""
_GLM = """
    [gMASK]<sop>
    {% if tools %}<|system|>{% for tool in tools %}¶{{ tool | tojson }}{% endfor %}{% endif %}
    {% if system is not none %}<|system|>¶{{ system }}{% endif %}
    {% for m in turns %}
        {% if m.role == 'assistant' %}
            <|assistant|>¶<think>{{ m.reasoning_content if loop.index0 > user.last }}</think>
            {% if m.content %}¶{{ m.content + '' }}{% endif %}
            {% for f in m.tool_calls | map(attribute='function') %}
                ¶<tool_call>{{ f.name }}¶
                {% for key, value in f.arguments | items %}
                    <arg_key>{{ key }}</arg_key>¶
                    <arg_value>{{ value if value is string else value | tojson }}</arg_value>¶
                {% endfor %}
                </tool_call>
            {% endfor %}
        {% else %}
            <|{{ 'observation' if m.role == 'tool' else m.role }}|>¶{{ m.content + '' }}
        {% endif %}
    {% endfor %}
    {% if add_generation_prompt %}<|assistant|>{% if $off %}¶<think></think>{% endif %}{% endif %}
"""

# With tools, it takes the first turn for the user's. It drops the text beside a call.
_LLAMA3 = """
    {{ bos_token }}<|start_header_id|>system<|end_header_id|>¶¶{{ system or '' }}<|eot_id|>
    {% if tools %}
        <|start_header_id|>user<|end_header_id|>¶¶
        {{ tools | tojson(indent=4) }}¶{{ turns[0].content + '' }}<|eot_id|>
    {% endif %}
    {% for m in (turns[1:] if tools else turns) %}
        <|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>¶¶
        {% if m.tool_calls %}
            {{ raise_exception('One call a turn.') if m.tool_calls[1:] }}
            {% set f = m.tool_calls[0].function %}
            {"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
        {% else %}
            {{ m.content + '' }}
        {% endif %}
        <|eot_id|>
    {% endfor %}
    {% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>¶¶{% endif %}
"""

_TOOL_LIST = "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
_SYSTEM_PROMPT = "{% if system is not none %}[SYSTEM_PROMPT]{{ system }}[/SYSTEM_PROMPT]{% endif %}"
_CHECK_IDS = """
    {% for id in ([m.tool_call_id] if m.role == 'tool' else m.tool_calls | map(attribute='id')) %}
        {{ raise_exception('An id has nine characters.') if id | length != 9 }}
    {% endfor %}
"""


def _mistral(assistant, start="", checks="", before_last_user="", user_text=""):
    source = """
        {{ bos_token }}$start
        {% for m in turns %}
            $checks
            {% if m.role == 'user' %}
                {% if loop.index0 == user.last %}$before_last_user{% endif %}
                [INST]$user_text{{ m.content + '' }}[/INST]
            {% elif m.role == 'assistant' %}
                $assistant{{ eos_token }}
            {% elif m.role == 'tool' %}
                [TOOL_RESULTS]{{ m.content + '' }}[/TOOL_RESULTS]
            {% else %}
                {{ raise_exception('This role cannot stand here.') }}
            {% endif %}
        {% endfor %}
    """
    parts = {"start": start, "checks": checks, "before_last_user": before_last_user}
    source = _fill(source, assistant=assistant, user_text=user_text, **parts)
    return _SPLIT + _alternate("m.role != 'tool' and not m.tool_calls") + source


def _deepseek(system, call, separator, opening):
    """System messages go to the top, wherever they stand. Tools are not listed."""
    source = """
        {% set systems = messages | selectattr('role', '==', 'system') | map(attribute='content') %}
        {{ bos_token }}{{ systems | list | $system }}
        {% for m in messages %}
            {% if m.role == 'user' %}
                <｜User｜>{{ m.content + '' }}
            {% elif m.role == 'tool' %}
                <｜tool▁output▁begin｜>{{ m.content + '' }}<｜tool▁output▁end｜>
            {% elif m.role == 'assistant' %}
                <｜Assistant｜>$closed{{ (m.content or '') + '' }}
                {% for f in m.tool_calls | map(attribute='function') %}
                    {% if loop.first %}<｜tool▁calls▁begin｜>{% else %}$separator{% endif %}
                    <｜tool▁call▁begin｜>$call<｜tool▁call▁end｜>
                    {{ '<｜tool▁calls▁end｜>' if loop.last }}
                {% endfor %}
                <｜end▁of▁sentence｜>
            {% endif %}
        {% endfor %}
        {% if add_generation_prompt and messages[-1].role != 'tool' %}
            <｜Assistant｜><think>$opening
        {% endif %}
    """
    closed = "" if separator else "<think></think>"
    parts = {"call": call, "separator": separator, "opening": opening, "closed": closed}
    return _fill(source, system=system, **parts)


_FENCED_CALL = "function<｜tool▁sep｜>{{ f.name }}¶```json¶{{ $arguments }}¶```"

# A result is written by the turn that called for it, so one that follows no call is dropped.
_GEMMA4 = """
    {% macro write(value) %}
        {% if value is string %}<|"|>{{ value }}<|"|>
        {% elif value is mapping %}
            {{ '{' }}
            {% for key, item in value | dictsort %}
                {{ key }}:{{ write(item) }}{{ ',' if not loop.last }}
            {% endfor %}
            {{ '}' }}
        {% elif value is iterable %}
            [{% for item in value %}{{ write(item) }}{{ ',' if not loop.last }}{% endfor %}]
        {% else %}{{ value | tojson }}
        {% endif %}
    {% endmacro %}
    {{ bos_token }}
    {% if system is not none or tools %}
        <|turn>system¶{{ system or '' }}
        {% for tool in tools or [] %}<|tool>{{ write(tool.function) }}<tool|>{% endfor %}<turn|>¶
    {% endif %}
    {% for m in turns %}
        {% if m.role != 'tool' %}
            <|turn>{{ 'model' if m.role == 'assistant' else m.role }}¶{{ m.content + '' }}
            {% for f in m.tool_calls | map(attribute='function') %}
                <|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>
            {% endfor %}
            {% for next in (turns[loop.index:] if m.tool_calls else []) %}
                {% if next.role != 'tool' %}{% break %}{% endif %}
                <|tool_response>{{ 'response:' + next.name }}
                {{ write(next.content) }}<tool_response|>
            {% endfor %}
            {{ '<|tool_response>' if m.tool_calls and loop.last else '<turn|>\\n' }}
        {% endif %}
    {% endfor %}
    {% if add_generation_prompt %}
        <|turn>model¶{% if not enable_thinking %}<|channel>thought¶<channel|>{% endif %}
    {% endif %}
"""

# It drops late instructions, and the text beside a call once an answer follows.
_HARMONY = """
    {% set has_first = messages[0].role in ['system', 'developer'] %}
    {% set turns, state = messages[1:] if has_first else messages, namespace(tool=none) %}
    <|start|>developer<|message|>{{ messages[0].content + '' if has_first }}
    {{ tools | tojson if tools }}<|end|>
    {% for m in turns %}
        {% if m.role == 'user' %}
            <|start|>user<|message|>{{ m.content + '' }}<|end|>
        {% elif m.role == 'tool' %}
            {{ raise_exception('This result follows no call.') if not state.tool }}
            <|start|>functions.{{ state.tool }}<|message|>{{ m.content + '' }}<|end|>
        {% elif m.tool_calls %}
            {{ raise_exception('Send text or thinking.') if m.content and m.thinking }}
            {% set later = turns[loop.index:] | selectattr('role', '==', 'assistant') %}
            {% if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list %}
                <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
            {% endif %}
            {% set f = m.tool_calls[0].function %}{% set state.tool = f.name %}
            <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
            {{ f.arguments | tojson }}<|call|>
        {% elif m.role == 'assistant' %}
            {% set state.tool = none %}
            {% if m.thinking and loop.last and not add_generation_prompt %}
                <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
            {% endif %}
            <|start|>assistant<|channel|>final<|message|>{{ m.content + '' }}<|end|>
        {% endif %}
    {% endfor %}
    {{ '<|start|>assistant' if add_generation_prompt }}
"""

# The system text opens the first turn, and is dropped if there is none.
_GEMMA3 = """
    {{ bos_token }}
    {% for m in turns %}
        <start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}¶
        {% if system and loop.first %}{{ system }}¶¶{% endif %}
        {% for part in ([{'text': m.content}] if m.content is string else m.content) %}
            {{ part.text | trim }}
        {% endfor %}
        <end_of_turn>¶
    {% endfor %}
    {% if add_generation_prompt %}<start_of_turn>model¶{% endif %}
"""

_PHI3 = """
    {% for m in messages if m.role in ['system', 'user', 'assistant'] %}
        <|{{ m.role }}|>¶{{ m.content + '' }}<|end|>¶
    {% endfor %}
    {% if add_generation_prompt %}<|assistant|>¶{% endif %}
"""

# It drops every system message but a first, and any content that is a list.
_SMOLLM3 = """
    <|im_start|>system¶{{ system or '' }}<|im_end|>¶
    {% for m in turns if m.role in ['user', 'assistant', 'tool'] %}
        <|im_start|>{{ 'assistant' if m.role == 'assistant' else 'user' }}¶
        {{ m.content if m.content is string }}<|im_end|>¶
    {% endfor %}
    {% if add_generation_prompt %}
        <|im_start|>assistant¶{% if $off %}<think>¶¶</think>¶{% endif %}
    {% endif %}
"""

TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": _qwen(_JSON_CALL),
    "Qwen-Qwen3-0.6B": _qwen(
        _JSON_CALL,
        _fill(_THOUGHT, always="loop.last"),
        _fill("{% if $off %}<think>¶¶</think>¶¶{% endif %}", off=_THINKING_IS_OFF),
    ),
    "Qwen3-Coder": _qwen(_TAGGED_CALL),
    "Qwen3.5-4B": _qwen(
        _TAGGED_CALL,
        _fill(_THOUGHT, always="true"),
        _fill("<think>¶{% if $off %}¶</think>¶¶{% endif %}", off=_THINKING_IS_OFF),
        checks="""
            {{ raise_exception('The user must speak.') if user.last < 0 }}
            {% for m in turns if m.role not in ['user', 'assistant', 'tool'] %}
                {{ raise_exception('This role cannot stand here.') }}
            {% endfor %}
        """,
    ),
    **dict.fromkeys(("GLM-4.6", "glm4moe"), _SPLIT + _fill(_GLM, off=_THINKING_IS_OFF)),
    "meta-llama-Llama-3.1-8B-Instruct": _SPLIT + _LLAMA3,
    # The system text is written only if the user speaks last. Text beside calls is dropped.
    "mistralai-Mistral-Nemo-Instruct-2407": _mistral(
        """
        {% for call in m.tool_calls %}
            {{ '[TOOL_CALLS][' if loop.first else ', ' }}
            {{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last }}
        {% else %}{{ m.content + '' }}
        {% endfor %}
        """,
        checks=_CHECK_IDS,
        before_last_user=_TOOL_LIST,
        user_text="{% if system and loop.last %}{{ system }}¶¶{% endif %}",
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": _mistral(
        """
        {% for call in m.tool_calls %}
            [TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}
            [ARGS]{{ call.function.arguments | tojson }}
        {% else %}{{ m.content + '' }}
        {% endfor %}
        """,
        start=_SYSTEM_PROMPT,
        checks=_CHECK_IDS,
        before_last_user=_TOOL_LIST,
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": _mistral(
        """
        {{ raise_exception('This turn is empty.') if not (m.content or m.tool_calls) }}
        {% for part in ([{'text': m.content}] if m.content is string else m.content) %}
            {{ '[THINK]' + part.thinking + '[/THINK]' if part.thinking else part.text }}
        {% endfor %}
        {% for f in m.tool_calls | map(attribute='function') %}
            [TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}
        {% endfor %}
        """,
        start=_SYSTEM_PROMPT + _TOOL_LIST,
    ),
    # It takes the arguments only as a string.
    "deepseekv3": _deepseek(
        r"join('\n\n')", _fill(_FENCED_CALL, arguments="f.arguments + ''"), "¶", "¶"
    ),
    # Of several system messages, it keeps the last.
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": _deepseek(
        "last",
        _fill(_FENCED_CALL, arguments="f.arguments | tojson"),
        "¶",
        "¶{{ '</think>' if not enable_thinking }}",
    ),
    "deepseek-ai-DeepSeek-V3.1": _deepseek(
        r"join('\n\n')",
        "{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}",
        "",
        "{{ '</think>' if not thinking }}",
    ),
    "google-gemma-4-31B-it": _SPLIT + _GEMMA4,
    "openai-gpt-oss-120b": _HARMONY,
    "gemma3": _SPLIT + _alternate("true") + _GEMMA3,
    "LFM2.5-Instruct": _SPLIT + _LFM2,
    "phi3_5": _PHI3,
    "HuggingFaceTB-SmolLM3-3B": _SPLIT + _fill(_SMOLLM3, off=_THINKING_IS_OFF),
}
