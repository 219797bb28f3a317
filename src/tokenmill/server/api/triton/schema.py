"""The one model that we claim to be: it has the inputs and outputs of both backends."""

from importlib.metadata import version

from tokenmill.core.errors import UnknownModelError
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.api.wire import Json
from tokenmill.upstreams.kserve.tensors import config_type

MAX_ID_CHARACTERS = 1024  # each reply of a stream repeats a request's id
MODEL_VERSION = "1"

VLLM_INPUTS = {
    "text_input": "BYTES",
    "stream": "BOOL",
    "exclude_input_in_output": "BOOL",
    "return_num_input_tokens": "BOOL",
    "return_num_output_tokens": "BOOL",
    "sampling_parameters": "BYTES",
    "return_finish_reason": "BOOL",
    "return_cumulative_logprob": "BOOL",
    "return_logprobs": "BOOL",
}
INPUTS = VLLM_INPUTS | {
    "max_tokens": "INT32",
    "min_tokens": "INT32",
    "min_length": "INT32",
    "temperature": "FP32",
    "top_k": "INT32",
    "top_p": "FP32",
    "seed": "UINT64",
    "random_seed": "UINT64",
    "repetition_penalty": "FP32",
    "frequency_penalty": "FP32",
    "presence_penalty": "FP32",
    "length_penalty": "FP32",
    "beam_width": "INT32",
    "num_return_sequences": "INT32",
    "stop_words": "BYTES",
    "bad_words": "BYTES",
    "end_id": "INT32",
    "pad_id": "INT32",
    "guided_decoding_guide_type": "BYTES",
    "guided_decoding_guide": "BYTES",
    "return_log_probs": "BOOL",
}
LIST_INPUTS = ("stop_words", "bad_words")

# Each one's datatype, and the input that asks for it.
OUTPUTS = {
    "text_output": ("BYTES", None),
    "num_input_tokens": ("UINT32", "return_num_input_tokens"),
    "num_output_tokens": ("UINT32", "return_num_output_tokens"),
    "finish_reason": ("BYTES", "return_finish_reason"),
    "cumulative_logprob": ("FP32", "return_cumulative_logprob"),
    "logprobs": ("BYTES", "return_logprobs"),
    "cum_log_probs": ("FP32", "return_log_probs"),
    "output_log_probs": ("FP32", "return_log_probs"),
    "sequence_index": ("INT32", None),
}

_PLATFORM = "tokenmill"


def check_version(model_version: str) -> None:
    if model_version not in ("", MODEL_VERSION):
        raise UnknownModelError(
            f"The model has no version {model_version!r:.40}. Use {MODEL_VERSION}, or none."
        )


def envelope(model: Pipeline, request_id: str) -> Json:
    """What every reply says, beside its outputs."""
    fields = {"model_name": model.name, "model_version": MODEL_VERSION}
    return fields | {"id": request_id} if request_id else fields


def server_metadata() -> Json:
    extensions = ["binary_tensor_data", "generate", "model_configuration", "parameters"]
    return {"name": _PLATFORM, "version": version("tokenmill"), "extensions": extensions}


def index_entry(model: ModelInfo) -> Json:
    state = "READY" if model.is_ready else "UNAVAILABLE"
    return {"name": model.name, "version": MODEL_VERSION, "state": state}


def model_metadata(model: ModelInfo) -> Json:
    return {
        "name": model.name,
        "versions": [MODEL_VERSION],
        "platform": _PLATFORM,
        "inputs": [
            {"name": name, "datatype": datatype, "shape": [-1 if name in LIST_INPUTS else 1]}
            for name, datatype in INPUTS.items()
        ],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1] * (1 + (name == "output_log_probs"))}
            for name, (datatype, _) in OUTPUTS.items()
        ],
    }


def model_config(model: ModelInfo) -> Json:
    def declare(tensor: Json) -> Json:
        data_type = config_type(tensor["datatype"])
        return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}

    metadata = model_metadata(model)
    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,
        "input": [declare(t) | {"optional": t["name"] != "text_input"} for t in metadata["inputs"]],
        "output": [declare(tensor) for tensor in metadata["outputs"]],
        "instance_group": [{"name": model.name, "kind": "KIND_CPU", "count": 1}],
        "model_transaction_policy": {"decoupled": True},
    }
