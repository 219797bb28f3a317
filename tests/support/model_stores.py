"""Writes models as Hugging Face's cache and Ollama's store hold them."""

import hashlib
import json

from tests.support.checkpoints import make_tiny
from tests.support.scripted_text import CHATML, byte_tokenizer


def add_to_cache(cache, repo_id, files, commit="a" * 40):
    """`files` is a folder, or paths by name."""
    repo = cache / f"models--{repo_id.replace('/', '--')}"
    snapshot = repo / "snapshots" / commit
    snapshot.mkdir(parents=True)
    paths = files if isinstance(files, dict) else {path.name: path for path in files.iterdir()}
    for name, path in paths.items():
        (snapshot / name).symlink_to(path)
    (repo / "refs").mkdir(exist_ok=True)
    (repo / "refs/main").write_text(commit)
    return snapshot


def add_to_store(store, path, **layers):
    """`path` is as under manifests/. A layer is a file, a text, or data for JSON."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, layer in layers.items():
        if hasattr(layer, "read_bytes"):
            content = layer.read_bytes()
        else:
            content = (layer if isinstance(layer, str) else json.dumps(layer)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    manifest = store / "manifests" / path
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


def save_talker(folder):
    """A tiny random model with a vocabulary of bytes and a chat template."""
    tokenizer = byte_tokenizer(("<|im_start|>", "<|im_end|>"))
    make_tiny("llama", vocab_size=tokenizer.backend.get_vocab_size()).save_pretrained(folder)
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": CHATML, **tokenizer.named_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
