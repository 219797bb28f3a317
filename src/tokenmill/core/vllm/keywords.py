"""The keywords of vLLM's `SamplingParams`, `StructuredOutputsParams` and methods of `LLM`."""

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.vllm.fates import Ignored, Refused, Table

SAMPLING_KEYWORDS = Table(
    InvalidRequestError,
    Ignored("detokenize flat_logprobs", "An output always has its text, and a list of logprobs."),
    Ignored(
        "output_kind= stream_interval=",
        "`generate` returns whole outputs, and `stream` yields each piece.",
    ),
    Ignored(
        "skip_clone skip_reading_prefix_cache output_text_buffer_length= watermarking",
        "It steers a part of vLLM's engine that Tokenmill lacks.",
    ),
    Refused("guided_decoding=", "Use `structured_outputs`."),
    Refused(
        "allowed_token_ids=",
        "Give those ids a `logit_bias` of 100, or use the `choice` of `structured_outputs`.",
    ),
    Refused("logprob_token_ids= prompt_logprob_token_ids=", "Use `LLM.score`."),
    Refused(
        "prompt_logprob_start= routed_experts_prompt_start=",
        "Outputs cover the whole prompt.",
        (0,),
    ),
    Refused("repetition_detection=", "Use `max_tokens` or a penalty."),
    Refused(
        "logits_processors= extra_args= trace_decode_token_ids=",
        "Tokenmill runs none of vLLM's plugins and debugging aids.",
    ),
)

STRUCTURED_OUTPUT_KEYWORDS = Table(
    InvalidRequestError,
    Ignored("disable_fallback", "Every grammar runs on llguidance."),
    Refused("disable_any_whitespace", "Set `whitespace_pattern`."),
    Refused("disable_additional_properties", "Set `additionalProperties` in the schema."),
    Refused("structural_tag=", "Use `tools`, or a `grammar`."),
)

METHOD_KEYWORDS = Table(
    InvalidRequestError,
    Ignored("concurrency_limit=", "`max_num_seqs` limits what runs at once."),
    Refused("mm_processor_kwargs=", "Give it to `LLM`."),
    Refused("tokenization_kwargs=", "Use `truncate_prompt_tokens`, or give token ids."),
    Refused("chat_template=", "Give it to `LLM`."),
    Refused("chat_template_content_format=", "Give it to `LLM`.", ("auto",)),
)
