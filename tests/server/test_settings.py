"""Flags, variables and the file are one set of settings."""

import os
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.checkpoints import GPT2, SMOLLM
from tests.support.servers import serve, wait_until
from tokenmill import LoadError
from tokenmill.server.settings import read_settings

EXAMPLE = Path(__file__).parents[2] / "examples/tokenmill.toml"


@pytest.fixture
def read(tmp_path, monkeypatch):
    for variable in [name for name in os.environ if name.startswith("TOKENMILL_")]:
        monkeypatch.delenv(variable)

    def read(content=None, models=(), flags=None, **variables):
        path = None if content is None else tmp_path / "tokenmill.toml"
        if path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        for name, value in variables.items():
            monkeypatch.setenv(f"TOKENMILL_{name}", value)
        return read_settings(models, flags or {}, path)

    return read


def test_a_flag_outranks_a_variable_then_a_models_table_then_the_top(read):
    content = "threads = 1\n[[models]]\nmodel = 'a'\nthreads = 2\n[[models]]\nmodel = 'b'"

    def threads(**arguments):
        return [model.threads for model, _ in read(content, **arguments).models]

    assert threads() == [2, 1]
    assert threads(THREADS=" ") == [2, 1]
    assert threads(THREADS="3") == [3, 3]
    assert threads(flags={"threads": 4}) == [4, 4]


def test_variables_take_every_type(read):
    settings = read(
        MODEL="a",
        PORT="9000",
        TRUNCATE="Yes",
        ALIAS="x, y",
        DRAIN_TIMEOUT="1.5",
        MEMORY_BUDGET="1.5 GiB",
        SERVED_MODEL_NAME="7",
        OVERRIDE_GENERATION_CONFIG='{"top_k": 5}',
    )
    ((model, hosting),) = settings.models
    assert (settings.listener.port, settings.listener.drain_timeout) == (9000, 1.5)
    assert settings.server.memory_budget_bytes == 3 * 2**29
    assert (model.truncate, model.served_model_name, hosting.alias) == (True, "7", ("x", "y"))
    assert model.override_generation_config == {"top_k": 5}


def test_variables_that_are_not_ours_do_no_harm(read):
    links = {"PORT": "tcp://10.0.0.1:80", "SERVICE_HOST": "10.0.0.1", "PORT_80_TCP_PORT": "80"}
    assert read(models=["a"], URL="http://127.0.0.1", **links).listener.port == 8000


def test_named_models_choose_among_the_files(read):
    settings = read(EXAMPLE.read_text(), ["large", "other"])
    found = [(m.model, m.quantization, m.max_model_len) for m, _ in settings.models]
    assert found == [("HuggingFaceTB/SmolLM2-360M-Instruct", "int8", 2048), ("other", "none", 2048)]


def test_paths_are_relative_to_the_file(read, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "chat.jinja").touch()
    content = "download_dir = './hub'\n[[models]]\nmodel = 'mine'\nchat_template = 'chat.jinja'"
    ((model, _),) = read(content).models
    paths = [model.model, model.chat_template, model.download_dir]
    assert paths == [str(tmp_path / name) for name in ("mine", "chat.jinja", "hub")]
    assert model.served_model_name == "mine"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("max_model_len", "max-model-len").replace("alias", "ALIAS"),
        lambda text: text.replace('["default"]', '"default"'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, save):
    assert read(save(EXAMPLE.read_text())) == read(EXAMPLE.read_text())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot = 80", "no setting 'prot'. Did you mean 'port'"),
        ("[[models]]\nmodel = 'a'\naliases = []", "model 1: .* Did you mean 'alias'"),
        ("[[models]]\nmodle = 'a'", "Did you mean 'model'"),
        ("[[models]]\nthreads = 1", "Add model = "),
        ("[[model]]\nmodel = 'a'", r"under a line \[\[models\]\]"),
        ("[models]\nmodel = 'a'", r"as a line \[\[models\]\]"),
        ("[[models]]\nmodel = 'a'\nport = 80", "port is for the whole server"),
        ("[[models]]\nmodel = 'a'\ntop_p = 0.5", "as override_generation_config.top_p"),
        ("[[models]]\nmodel = 'a'\noverride_generation_config.top_p = 2", "top_p must be"),
        ("[[models]]\nmodel = 'a'\noverride_generation_config.topk = 2", "mean 'top_k'"),
        ("[[models]]\nmodel = 'a'\nidle_timeout = nan", "--idle-timeout takes seconds"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'b'\ndevice = 'gpu'", "For b: --device"),
        ("revision = 'x'\nmodels = [{model = 'a'}, {model = 'b'}]", "--revision is for one model"),
        ("port = '80'", "port takes a whole number, not '80'"),
        ("threads = true", "threads takes a whole number"),
        ("truncate = 'no'", "truncate takes true or false"),
        ("upstream_api_key = 12345", r"takes text in quotes\.$"),
        ("max-num-seqs = 1\nmax_num_seqs = 2", "given twice"),
        ("port = 1\nhost = localhost", "not valid TOML: .* line 2"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
        pytest.param("a = " + "[" * 100_000, "not valid TOML", id="nested"),
        pytest.param("#" * 2**21, "over 1 MiB", id="large"),
        ("alias = ['a']", "--alias is for a model that is named"),
        ("trust_remote_code = true", "--trust-remote-code is for a model that is named"),
        ("allow_pull = true\n[[models]]\nmodel = 'a'", "started with no model"),
    ],
)
def test_a_mistake_in_the_file_is_named(read, content, message):
    with pytest.raises(LoadError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"QUANTISATION": "int8"}, "Did you mean TOKENMILL_QUANTIZATION"),
        ({"PORT": "eighty"}, "TOKENMILL_PORT takes a whole number"),
        ({"TRUNCATE": "maybe"}, "TOKENMILL_TRUNCATE takes true or false"),
        ({"CONFIG": "none.toml"}, "Cannot read none.toml"),
    ],
)
def test_a_mistake_in_a_variable_is_named(read, variables, message):
    with pytest.raises(LoadError, match=message):
        read(models=["a"], **variables)


def test_the_command_serves_a_files_models_and_gives_memory_back(tmp_path, monkeypatch):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "tokenmill.toml").write_text(f"""
        port = 1
        max_model_len = 32
        truncate = true

        [[models]]
        model = "{SMOLLM}"
        served_model_name = "smol"

        [[models]]
        model = "{GPT2}"
        alias = "counter"
        chat_template = "chat.jinja"
        override_generation_config = {{ temperature = 0, max_new_tokens = 1 }}
        idle_timeout = 0.01
    """)
    monkeypatch.setenv("TOKENMILL_MAX_MODEL_LEN", "64")
    with serve(f"--config={tmp_path / 'tokenmill.toml'}", "--no-truncate") as server:
        assert (server.model, server.client.models.retrieve("smol").max_model_len) == ("smol", 64)
        assert server.post("/v1/completions", prompt=[5] * 99).status_code == 400

        process = psutil.Process(server.process.pid)
        before_bytes = process.memory_info().rss
        messages = [{"role": "user", "content": "One, two, three,"}]
        reply = server.client.chat.completions.create(model="counter", messages=messages)
        assert (reply.model, reply.choices[0].message.content) == (GPT2, " four")
        # Its weights take 500 MB.
        wait_until(lambda: process.memory_info().rss < before_bytes + 100e6)
        assert not server.client.models.retrieve("counter").loaded


def test_the_files_that_we_ship_are_valid(read):
    root = EXAMPLE.parents[1]
    assert EXAMPLE.read_text().partition("\n")[2] in (root / "docs/operations.md").read_text()
    config_map, deployment, _ = yaml.safe_load_all((root / "deploy/kubernetes.yaml").read_text())
    listener = read(config_map["data"]["tokenmill.toml"]).listener
    pod = deployment["spec"]["template"]["spec"]
    assert pod["containers"][0]["ports"][0]["containerPort"] == listener.port
    assert pod["terminationGracePeriodSeconds"] > 5 + listener.drain_timeout + 8
