"""Downloads a model without loading it."""

from tokenmill.checkpoints.gguf_names import DEFAULT_TAG
from tokenmill.checkpoints.hub import HubModel
from tokenmill.checkpoints.locate import split_hub_name
from tokenmill.checkpoints.selection import Needs, ReportProgress
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.loader.load import find_spec


def pull(config: ModelConfig, report: ReportProgress) -> int:
    """Returns the size of the weights, in bytes.

    The name is only ever a hub id. A model that cannot run is refused before its weights.
    """
    repo_id, tag = split_hub_name(config.model)
    if repo_id.count("/") != 1:
        raise LoadError(
            f"{config.model!r:.200} is not a Hugging Face id, such as owner/name or "
            "owner/name:Q4_K_M. For a model of Ollama's library, run `ollama pull`: Tokenmill "
            "reads it from Ollama's store."
        )
    needs = Needs(
        tag=tag,
        default_tag=DEFAULT_TAG,
        code=config.trust_remote_code,
        vet=lambda checkpoint: find_spec(config, checkpoint),
    )
    checkpoint = HubModel(repo_id, config, report).fetch(needs)
    return sum((checkpoint.folder / name).stat().st_size for name in checkpoint.list_shards())
