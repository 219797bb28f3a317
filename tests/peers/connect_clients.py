"""Runs the recipes of docs/connect.md with the real clients.

    python -m tests.peers.connect_clients CLIENT=BIN_FOLDER...

CLIENT is one of codex, claude, aider, litellm, langchain and agents. BIN_FOLDER holds its command,
or the `python` that has it installed. Each client gets a scratch home, and runs in a network
namespace with only loopback. The replies are scripted. SmolLM3's tokenizer and template, the
grammar and the prefix cache are real.

The clients are too large for CI. tests/api/test_agents.py replays requests of the same shapes.
"""

import itertools
import os
import re
import struct
import subprocess
import sys
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.scripted_engine import ScriptedEngine, call_text, save_stand_in
from tests.support.servers import serve_in_thread

MODEL = "HuggingFaceTB/SmolLM3-3B"
MIN_REUSE = 0.9  # of each prompt, by the next request
NOTE, ANSWER, WEATHER = "The key is under the mat.", "That is all.", "Sleet, 1 C"
NOTICE = "The image here was left out"
PATCH = '*** Begin Patch\n*** Add File: new.txt\n+Say "café".\n*** End Patch\n'
RECIPES = (Path(__file__).parents[2] / "docs/connect.md").read_text()
_STAND_IN = "TOKENMILL_STAND_IN"  # set inside the namespace
_OFFLINE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "AIDER_GIT": "false",
    "AIDER_SHOW_RELEASE_NOTES": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
}
_CODEX_OFFLINE = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
sandbox_mode = "workspace-write"
"""


@dataclass
class Trial:
    client: str
    heading: str  # of its recipe
    replies: list[str]
    results: list[str]  # what the last prompt must hold
    model: str = "local"
    files: dict[str, str] = field(default_factory=dict)  # what the client must have written


_FORECAST = [f"<think>\nI will look.\n</think>\n{call_text('get_weather', city='Oslo')}", ANSWER]
TRIALS = [
    Trial(
        "codex",
        "Codex CLI",
        [
            "<think>\nI will read it.\n</think>\n" + call_text("exec_command", cmd="cat notes.txt"),
            call_text("view_image", path="dot.png"),
            call_text("goals__get_goal"),
            ANSWER,
        ],
        [NOTE, NOTICE, '"goal":null'],
    ),
    # For a model that it knows, Codex sends a custom tool, and searches for its other tools.
    Trial(
        "codex",
        "Codex CLI",
        [
            call_text("apply_patch", input=PATCH),
            call_text("tool_search", query="get the goal"),
            call_text("goals__get_goal"),
            ANSWER,
        ],
        ['"goal":null'],
        model="gpt-5.5",
        files={"new.txt": 'Say "café".\n'},
    ),
    Trial(
        "claude",
        "Claude Code",
        [
            "<think>\nI will read it.\n</think>\n" + call_text("Bash", command="cat notes.txt"),
            call_text("Read", file_path="dot.png"),
            call_text("ToolSearch", query="select:CronList", max_results=1),
            call_text("CronList"),
            ANSWER,
        ],
        [NOTE, NOTICE, "No scheduled jobs"],
    ),
    Trial(
        "aider",
        "aider",
        [f"notes.txt\n```\nLa clé.\n```\n{ANSWER}"],
        [NOTE],
        files={"notes.txt": "La clé.\n"},
    ),
    Trial("litellm", "LiteLLM", _FORECAST, [WEATHER]),
    Trial("langchain", "LangChain", _FORECAST, [WEATHER]),
    Trial("agents", "OpenAI Agents SDK", _FORECAST, [WEATHER]),
]


def one_pixel_png():
    header = struct.pack(">2I5B", 1, 1, 8, 0, 0, 0, 0)  # 8-bit grey
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(bytes(2)), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def run_recipe(trial, bin_folder, url, home):
    """Returns what the client printed."""
    section = RECIPES.partition(f"\n## {trial.heading}\n")[2].partition("\n## ")[0]
    section = section.replace("http://127.0.0.1:8000", url).replace("local", trial.model)
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
    if "toml" in blocks:
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(_CODEX_OFFLINE + blocks["toml"])
    path = f"{Path(bin_folder).absolute()}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", blocks["sh"]] if "sh" in blocks else ["python", "-c", blocks["python"]],
        env=_OFFLINE | {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8"},
        cwd=home / "project",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_trial(trial, bin_folder, stand_in):
    engine = ScriptedEngine(stand_in, served_model_name=trial.model)
    engine.say(*trial.replies)
    with serve_in_thread(engine.model) as server, tempfile.TemporaryDirectory() as scratch:
        (project := Path(scratch) / "project").mkdir()
        (project / "notes.txt").write_text(f"{NOTE}\n")
        (project / "dot.png").write_bytes(one_pixel_png())
        printed = run_recipe(trial, bin_folder, server.url, Path(scratch))
        exchanges = engine.exchanges
        counts = [f"{e.num_prompt_tokens} ({e.num_cached_tokens} cached)" for e in exchanges]
        print(f"{trial.heading}, as {trial.model}: prompts of {', '.join(counts)} tokens")
        assert ANSWER in printed and len(exchanges) == len(trial.replies), printed
        for result in trial.results:
            assert result in exchanges[-1].prompt, exchanges[-1].prompt[-3000:]
        for name, text in trial.files.items():
            assert (project / name).read_text() == text
        for earlier, later in itertools.pairwise(exchanges):
            assert later.num_cached_tokens >= MIN_REUSE * earlier.num_prompt_tokens


def enter_namespace():
    """The model's files are fetched first, since nothing can be reached from inside."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    isolate = ["unshare", "--net", *as_root, "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {_STAND_IN: str(save_stand_in(MODEL, Path(folder)))}
        command = [*isolate, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        return subprocess.run(command, env=environment).returncode


def main():
    bin_folders = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    if not bin_folders or bin_folders.keys() - {trial.client for trial in TRIALS}:
        sys.exit(__doc__)
    if _STAND_IN not in os.environ:
        sys.exit(enter_namespace())
    for trial in TRIALS:
        if trial.client in bin_folders:
            run_trial(trial, bin_folders[trial.client], os.environ[_STAND_IN])


if __name__ == "__main__":
    main()
