"""Command lines and YAML files that were written for vLLM."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.servers import serve
from tokenmill.cli.main import app
from tokenmill.core.errors import LoadError
from tokenmill.core.settings import flag
from tokenmill.core.vllm.fates import Honoured, Ignored, Refused
from tokenmill.core.vllm.flags import FLAGS, SHORT_FLAGS
from tokenmill.core.vllm.keywords import (
    METHOD_KEYWORDS,
    SAMPLING_KEYWORDS,
    STRUCTURED_OUTPUT_KEYWORDS,
)
from tokenmill.server.settings import GROUPS

PAGE = Path(__file__).parents[2] / "docs/from-vllm.md"
OURS = {field.name for group in GROUPS for field in dataclasses.fields(group)}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Runs `serve` up to its launch. Gives all its settings by name, or else its error."""
    launched = []
    monkeypatch.setattr("tokenmill.cli.serve.launch", lambda s, on_ready: launched.append(s))
    monkeypatch.setattr("tokenmill.cli.serve.use_log_format", lambda name: None)
    monkeypatch.setattr(FLAGS, "_logged", set())
    monkeypatch.chdir(tmp_path)

    def read(line, yaml=None):
        if yaml is not None:
            Path("c.yaml").write_bytes(yaml.encode() if isinstance(yaml, str) else yaml)
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        if result.exit_code:
            return result.stderr
        settings = launched.pop()
        groups = (settings.listener, settings.server, *settings.models[0])
        found = {name: value for group in groups for name, value in vars(group).items()}
        return found | {"models": [config.model for config, _ in settings.models]}

    return read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --max-model-len 8k", {"max_model_len": 8000}),
        ("m --kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "int8"}),
        ("m --max_model_len=8K", {"max_model_len": 8192}),
        ("m --max-model-len 25.6k --max-num-batched-tokens 2K", {"max_model_len": 25600}),
        ("--max-model-len -1 m", {"max_model_len": None}),
        ("m --no-enable-prefix-caching --seed -1", {"enable_prefix_caching": False, "seed": -1}),
        ("m --enable_prefix_caching", {"enable_prefix_caching": True}),
        ("m --enable-prefix-caching=False", {"enable_prefix_caching": False}),
        ("m --enable-chunked-prefill false --enforce-eager True --enable-lora false", {}),
        ("--trust-remote-code true m", {"trust_remote_code": True}),
        ("--trust-remote-code False m", {"trust_remote_code": False}),
        ("m --tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("--enforce-eager m --swap-space 4 --kv-cache-dtype auto --reasoning-parser qwen3", {}),
        ("m -O3 -cc.mode=3 --no-enable-chunked-prefill --cudagraph-capture-sizes 1 2 -pp 1", {}),
        ("m --structured-outputs-config.backend xgrammar --no-enable-lora", {}),
        (
            """m --lora-modules a=b '{"name": "c", "path": "d=e", "base_model_name": "m"}'""",
            {"lora_modules": ("a=b", "c=d=e")},
        ),
        ("--model m -tp 2", {"tensor_parallel_size": 2, "device": "cuda"}),
        ("m --tensor-parallel 2 --gpu-memory-util 0.5", {"gpu_memory_utilization": 0.5}),
        ("m -dp 2 -q gguf --load-format gguf", {"replicas": 2, "quantization": "none"}),
        ("m --kv-cache-memory-bytes 1G", {"kv_cache_memory": 2**30}),
        (
            "m --served-model-name a b c --alias d",
            {"served_model_name": "a", "alias": tuple("bcd")},
        ),
        ("--served-model-name a b --model m", {"served_model_name": "a", "alias": ("b",)}),
        ("--served-model-name a m", {"served_model_name": "a", "alias": ()}),
        ("--api-key -k_1 m --api-key=2 n/n", {"api_key": ("-k_1", "2"), "models": ["m", "n/n"]}),
        (
            """m --allowed-origins '["a", "b"]' --allowed-origins c""",
            {"allowed_origins": tuple("abc")},
        ),
        ("m --no-enable-log-requests", {"disable_log_requests": True}),
        ("m --disable-log-stats --no-disable-log-requests", {"disable_log_stats": True}),
        (f"m --rope-scaling '{json.dumps(YARN)}'", {"hf_overrides": {"rope_scaling": YARN}}),
        (
            "m --hf-overrides.rope_scaling.rope_type yarn --hf_overrides.rope_scaling.factor=4.0 "
            """--hf-overrides '{"a": 1}' --hf-overrides.b+ x,y --rope-theta 1e6""",
            {"hf_overrides": {"rope_scaling": YARN, "a": 1, "b": ["x", "y"], "rope_theta": 1e6}},
        ),
        (
            """m --override-generation-config.top_k 5 --override-generation '{"top_p": 1}'""",
            {"override_generation_config": {"top_k": 5, "top_p": 1}},
        ),
    ],
)
def test_a_pasted_command_line(read, line, expected):
    found, expected = read(line), {"models": ["m"]} | expected
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kv-cache-dtype nvfp4", "--kv-cache-dtype must be auto, which follows --dtype, or"),
        ("--lora-modules a=b c", "--lora-modules takes NAME=PATH, not 'c'"),
        ("--lora-modules a=b --lora-modules a=c", "have one name"),
        ("-pp 2", "--pipeline-parallel-size"),
        ("-q fp8", "not 'fp8'. Those quantize an original"),
        ("--structured-outputs-config.disable_any_whitespace true", "is not supported"),
        ("--max-model-len 8.5", "takes a whole number, such as 8192, 8k or 8K"),
        ("--hf-overrides {", "--hf-overrides takes JSON"),
        ("--swap-space", "--swap-space needs a value"),
        ("-tp 2 --device cpu", "needs GPUs"),
        ("--max-model-lem 5", "--max-model-len"),
    ],
)
def test_a_refusal_has_its_reason(read, line, message):
    assert message in read(f"m {line}")


def test_every_flag_that_is_not_honoured_meets_its_fate(read, caplog):
    ignored = []
    for name, (arity, fate) in FLAGS.options.items():
        assert (name in OURS) <= isinstance(fate, Honoured), f"{name} is a setting of ours"
        if isinstance(fate, Ignored):
            ignored += [flag(name), *{"none": [], "one": ["1"], "many": ["1", "2"]}[arity]]
    assert read(" ".join(["m", *ignored])) == read("m")
    logged = [record.getMessage().partition(" is ignored. ")[0] for record in caplog.records]
    assert logged == [word for word in ignored if word.startswith("--")]
    for name, (_, fate) in FLAGS.options.items():
        if isinstance(fate, Refused):
            with pytest.raises(
                LoadError, match=re.escape(f"{name} is not supported. {fate.reason}")
            ):
                FLAGS.translate({name: "7"}, OURS)
    assert set(SHORT_FLAGS.values()) <= OURS | FLAGS.options.keys()


def test_a_second_key_after_one_flag_is_pointed_out_and_not_shown(read, caplog):
    read("m --api-key first second")
    assert "repeat the flag" in caplog.text and "second" not in caplog.text


YAML = """\
# From a deployment.
model: m
port: "9000"
max-model-len: 8K
served-model-name: [a, 7]
api-key: 0123
no-enable-prefix-caching: true
enforce_eager: yes
enable-lora: false
revision:
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
default-chat-template-kwargs.enable_thinking: false
override-generation-config: '{"top_k": 5}'
"""
AS_FLAGS = f"""m --port 9000 --max-model-len 8192 --served-model-name a 7 --api-key 0123
    --no-enable-prefix-caching --rope-scaling '{json.dumps(YARN)}'
    --default-chat-template-kwargs '{{"enable_thinking": false}}'
    --override-generation-config.top_k 5"""


@pytest.mark.parametrize("content", [YAML, YAML.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_yaml_file_means_what_its_flags_do(read, content):
    found = read("--config c.yaml", content)
    assert found["alias"] == ("7",) and found == read(AS_FLAGS)


def test_the_command_line_outranks_a_yaml_file(read):
    found = read("other --config c.yaml --max-model-len -1", YAML)
    assert (found["models"], found["max_model_len"], found["port"]) == (["other"], None, 9000)
    assert read("--config c.yaml --served-model-name x y")["models"] == ["m"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot: 80", "no setting 'prot'. Did you mean 'port'"),
        ("port: eighty", "port takes a whole number"),
        ("port: 1\nPORT: 2", "given twice"),
        ("pipeline-parallel-size: 2", "pipeline_parallel_size is not supported"),
        ("port: 1\napi-key: 'secret", "not valid YAML: found unexpected end of stream, at line 2"),
        ("port = 1", "one setting on each line"),
        ("model: [a, b]", "use a TOML file"),
        ("a: &a [1]\nb: [*a, *a]", "in place of each *alias"),
        ("hf-overrides: {a: !!python/object/apply:os.getcwd []}", "not valid YAML"),
        ("hf-overrides: {a: 2024-13-45}", "not valid YAML"),
        pytest.param("a: " + "[" * 100_000, "not valid YAML", id="nested"),
        ("port: 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_yaml_file_is_named(read, content, message):
    error = read("m --config c.yaml", content)
    assert message in error and "c.yaml" in error and "secret" not in error


def test_a_server_runs_with_pasted_flags_and_logs_those_that_it_ignores(tiny):
    flags = "--enforce-eager --served_model_name a b --max-model-len 0.1k --log-format json"
    with serve(f"--model={tiny('llama')}", "--threads", 1, *flags.split()) as server:
        assert server.client.models.retrieve("a").max_model_len == 100
        assert server.complete(model="b", prompt=[5], max_tokens=1)["model"] == "a"
        first = json.loads(server.read_log().splitlines()[0])
    assert first["message"].startswith("--enforce-eager is ignored.")


def markdown_rows(table, kind, spell):
    """The rows that the page must have."""
    lines = []
    for row in (row for row in table.rows if isinstance(row, kind)):
        names = ", ".join(f"`{spell(option.partition('=')[0])}`" for option in row.options.split())
        cells = [names, row.reason]
        if kind is Refused:
            values = [f"`{value}`" for value in row.unless if not isinstance(value, list)]
            cells.append(", ".join(values + [f"key `{key}`" for key in row.unless_keys]))
        lines.append(f"| {' | '.join(cells)} |")
    return lines


@pytest.mark.parametrize("kind", [Honoured, Ignored, Refused])
def test_the_page_shows_every_fate(kind):
    def rows_under(heading):
        section = PAGE.read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
        return [line for line in section.splitlines() if line.startswith("| `")]

    assert rows_under(f"{kind.__name__} flags") == markdown_rows(FLAGS, kind, flag)
    tables = (SAMPLING_KEYWORDS, STRUCTURED_OUTPUT_KEYWORDS, METHOD_KEYWORDS)
    expected = [row for table in tables for row in markdown_rows(table, kind, str)]
    assert rows_under(f"{kind.__name__} keywords") == expected
