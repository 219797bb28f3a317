"""How much a process grows for one long prompt, with Gemma-3-1B's layers, window and KV cache.

The rest of the model is made thin. It uses only the public API, so it also runs on a release.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import psutil

from tokenmill import LLM, SamplingParams

_CONFIG = {
    "model_type": "gemma3_text",
    "dtype": "bfloat16",
    "num_hidden_layers": 26,
    "sliding_window": 512,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "vocab_size": 1000,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--head-size", type=int, default=256)
    options = parser.parse_args()
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    prompt = random.Random(0).choices(range(1000), k=options.tokens)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps(_CONFIG | {"head_dim": options.head_size})
        )
        with LLM(folder, load_format="dummy", max_model_len=options.tokens + 100) as llm:
            before_bytes = psutil.Process().memory_info().rss
            (reply,) = llm.generate([prompt], params)[0].outputs
            grown_bytes = psutil.Process().memory_info().rss - before_bytes
            (next_turn,) = llm.generate([prompt + reply.token_ids + prompt[:20]], params)
    print(f"Resident memory grew by {grown_bytes / 2**20:.1f} MiB.")
    print(f"The next turn reused {next_turn.num_cached_tokens} tokens.")
    print(f"Its reply's logprob is {next_turn.outputs[0].cumulative_logprob!r}.")


if __name__ == "__main__":
    main()
