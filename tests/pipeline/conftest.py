import pytest
import transformers

from tests.support.checkpoints import SMOLLM, real_folder
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.pipeline.tokenizer import Tokenizer

CORPUS = ["the quick brown fox jumps over the lazy dog", "user assistant system hello, world"] * 5


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def tokenizer_pair(request, tmp_path_factory):
    """Ours and transformers', from the same files. Both know ChatML's control tokens."""
    folder = real_folder(SMOLLM)
    if request.param == "sentencepiece":
        folder = tmp_path_factory.mktemp("sentencepiece")
        words = sorted({f"▁{word}" for line in CORPUS for word in line.split()})
        merges = sorted(
            {(w[:n], w[n]) for w in words for n in range(1, len(w))}, key=lambda m: (len(m[0]), m)
        )
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces += sorted(set("".join(words))) + ["".join(merge) for merge in merges]
        vocab = {piece: index for index, piece in enumerate(pieces)}
        made = transformers.LlamaTokenizer(vocab, merges, add_bos_token=True)
        end = transformers.AddedToken("<|im_end|>", rstrip=True, special=True, normalized=False)
        made.add_special_tokens({"extra_special_tokens": ["<|im_start|>", end]})
        made.save_pretrained(folder)
    # This class takes tokenizer.json as it is.
    theirs = transformers.TokenizersBackend.from_pretrained(folder)
    return Tokenizer.load(Checkpoint(folder)), theirs
