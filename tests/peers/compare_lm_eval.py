"""Checks that lm-evaluation-harness gets the scores from a server that its `hf` backend gets.

    python -m tests.peers.compare_lm_eval PATH_TO_LM_EVAL [MODEL]

The harness is too large for CI. tests/api/test_lm_eval.py pins what it relies on.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.servers import serve

MAX_ERROR_NATS_PER_WORD = 1e-3
CONTEXT = 128  # so that the longer texts are scored in several windows

_LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text()
_PARAGRAPHS = [words for text in _LICENSE.split("\n\n") if len(words := text.split()) > 40]
_SUMS = [
    {"text": f"{a} plus {b} is", "options": [str(a + b + i) for i in (-1, 0, 1)], "target": 1}
    for a in range(2, 6)
    for b in (3, 8)
]
_CLOZES = [{"text": " ".join(words[:24]), "target": f" {words[24]}"} for words in _PARAGRAPHS[:12]]
# By output type: the documents, the metrics, and the task's other settings.
TASKS = {
    "multiple_choice": (_SUMS, ["acc", "acc_norm"], {"doc_to_choice": "options"}),
    "loglikelihood": (_CLOZES, ["acc", "perplexity"], {}),
    "loglikelihood_rolling": (
        [{"text": "", "target": " ".join(words)} for words in sorted(_PARAGRAPHS, key=len)[-3:]],
        ["bits_per_byte"],
        {},
    ),
    "generate_until": (
        _CLOZES[:6],
        ["exact_match"],
        {"generation_kwargs": {"until": [",", "\n"], "max_gen_toks": 12, "do_sample": False}},
    ),
}


def write_tasks(folder):
    for kind, (documents, metrics, settings) in TASKS.items():
        data = folder / f"{kind}.jsonl"
        data.write_text("\n".join(map(json.dumps, documents)))
        task = {
            "task": kind,
            "output_type": kind,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "doc_to_text": "text",
            "doc_to_target": "target",
            "metric_list": [{"metric": metric} for metric in metrics],
        }
        (folder / f"{kind}.yaml").write_text(json.dumps(task | settings))


def evaluate(lm_eval, folder, backend, arguments):
    """By task: the metrics, and the model's answer to each request."""
    output = folder / backend
    command = [lm_eval, "--model", backend, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--batch_size", "4"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    subprocess.run(
        [*command, "--log_samples", "--output_path", output],
        env=os.environ | offline,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    metrics = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    results = {}
    for kind in TASKS:
        rows = next(output.rglob(f"samples_{kind}_2*")).read_text().splitlines()
        results[kind] = metrics[kind], [json.loads(row)["filtered_resps"] for row in rows]
    return results


def flatten(answer):
    return [leaf for part in answer for leaf in flatten(part)] if type(answer) is list else [answer]


def error_nats(kind, ours, theirs):
    """An answer is a text, a logprob, or whether the target was the greedy choice."""
    if kind == "generate_until" or ours in ("True", "False"):
        return 0 if ours == theirs else float("inf")
    return abs(float(ours) - float(theirs))


def main(lm_eval, model=SMOLLM):
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        with serve(model, "--dtype", "float32") as server:
            # This backend's windows are two tokens shorter than its `max_length`.
            remote = f"base_url={server.url}/v1/completions,max_length={CONTEXT + 2}"
            ours = evaluate(lm_eval, folder, "local-completions", f"model={model},{remote}")
        local = f"pretrained={real_folder(model)},dtype=float32,max_length={CONTEXT}"
        theirs = evaluate(lm_eval, folder, "hf", local)

    is_equal = True
    for kind, (documents, metrics, _) in TASKS.items():
        errors = [
            error_nats(kind, *pair) / len(str(document["target"]).split())
            for document, *answers in zip(documents, ours[kind][1], theirs[kind][1], strict=True)
            for pair in zip(*map(flatten, answers), strict=True)
        ]
        is_equal &= max(errors) < MAX_ERROR_NATS_PER_WORD
        print(f"{kind}: at most {max(errors):.1e} nats a word apart")
        for metric in metrics:
            values = [results[kind][0][f"{metric},none"] for results in (ours, theirs)]
            print(f"  {metric}: {values[0]:.6f}, and with hf {values[1]:.6f}")
    return 0 if is_equal else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
