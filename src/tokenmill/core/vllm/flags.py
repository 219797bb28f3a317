"""The flags of `vllm serve` and `vllm run-batch`, which are also the keywords of vLLM's `LLM`.

It includes those that vLLM has dropped and that are still common in scripts.
"""

from tokenmill.core.errors import LoadError
from tokenmill.core.vllm import values
from tokenmill.core.vllm.fates import Honoured, Ignored, Refused, Table

SHORT_FLAGS = {
    "-O": "optimization_level", "-ac": "attention_config", "-asc": "api_server_count",
    "-cc": "compilation_config", "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size", "-dpa": "data_parallel_address", "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb", "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local", "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port", "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel", "-n": "nnodes", "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size", "-q": "quantization", "-r": "node_rank",
    "-sc": "speculative_config", "-tp": "tensor_parallel_size",
}  # fmt: skip

_FOR_SERVERS = "It is ignored outside a server."

_HONOURED = (
    Honoured(
        "max_model_len=",
        "`8k` is 8,000 and `8K` is 8,192. `-1` and `auto` take the longest context that fits.",
        values.context_length,
    ),
    Honoured(
        "max_num_batched_tokens=",
        "It takes `8k` and `8K` too.",
        lambda value: {"max_num_batched_tokens": values.count(value)},
    ),
    Honoured(
        "kv_cache_memory_bytes=",
        "It sets `--kv-cache-memory`.",
        lambda value: {"kv_cache_memory": values.count(value)},
    ),
    Honoured(
        "served_model_name=...",
        "Names after the first become a server's `--alias`.",
        values.served_names,
    ),
    Honoured(
        "lora_modules=...",
        "Each may be JSON with a `name` and a `path`. One flag takes several.",
        values.lora_modules,
    ),
    Honoured(
        "allowed_media_domains=...",
        "It takes several hosts at once. Unlike in vLLM, without it nothing is fetched.",
        lambda value: {"allowed_media_domains": [value] if isinstance(value, str) else value},
    ),
    Honoured(
        "limit_mm_per_prompt=",
        "Its `image` sets `--max-images`, or if 0, `--language-model-only`.",
        values.image_limit,
    ),
    Honoured("allowed_origins=", "It takes a JSON list too.", values.origins),
    Honoured(
        "dtype=",
        "It takes a dtype of torch too.",
        lambda value: {"dtype": str(value).removeprefix("torch.")},
    ),
    Honoured(
        "kv_cache_dtype=",
        "Every 8-bit type, such as `fp8`, means `int8` with a scale for each token and head.",
        values.kv_cache_dtype,
    ),
    Honoured(
        "load_format=",
        "Loaders of ordinary files, such as `gguf`, `pt` and `runai_streamer`, mean `auto`.",
        values.load_format,
    ),
    Honoured(
        "quantization=",
        "Names of stored formats, such as `awq` and `gguf`, mean `none`. `fp8` is refused.",
        values.quantization,
    ),
    Honoured(
        "task= runner=",
        "`embed`, `classify` and `score` set `--convert`. Otherwise the model's files decide.",
        values.task,
    ),
    Honoured(
        "pooler_config= override_pooler_config=",
        "Its keys can be `pooling_type` and `normalize`.",
        lambda value: {"pooler_config": values.json_object(value)},
    ),
    Honoured("hf_token=", "`True` means the stored token.", values.hf_token),
    Honoured(
        "hf_overrides=",
        "It takes JSON or a dict, and no function.",
        lambda value: {"hf_overrides": values.json_object(value)},
    ),
    Honoured(
        "rope_scaling=",
        "It sets that key of `--hf-overrides`.",
        lambda value: {"hf_overrides": {"rope_scaling": values.parse_json(value)}},
    ),
    Honoured(
        "rope_theta=",
        "It sets that key of `--hf-overrides`.",
        lambda value: {"hf_overrides": {"rope_theta": values.parse_json(value)}},
    ),
    Honoured(
        "spec_method=",
        "It sets `method` in `--speculative-config`.",
        lambda value: {"speculative_config": {"method": value}},
    ),
    Honoured(
        "spec_model= speculative_model=",
        "It sets `model` in `--speculative-config`.",
        lambda value: {"speculative_config": {"model": value}},
    ),
    Honoured(
        "spec_tokens= num_speculative_tokens=",
        "It sets `num_speculative_tokens` in `--speculative-config`.",
        lambda value: {"speculative_config": {"num_speculative_tokens": values.count(value)}},
    ),
    Honoured("data_parallel_size=", "Above 1, it sets `--replicas`.", values.replicas),
    Honoured("shutdown_timeout=", "It sets `--drain-timeout`.", values.drain_timeout),
    Honoured(
        "enable_log_requests",
        "It is the opposite of `--disable-log-requests`.",
        lambda value: {"disable_log_requests": not value},
    ),
    Honoured("disable_log_requests", _FOR_SERVERS, lambda value: {"disable_log_requests": value}),
    Honoured("disable_log_stats", _FOR_SERVERS, lambda value: {"disable_log_stats": value}),
)

_IGNORED = (
    Ignored(
        "enforce_eager compilation_config= optimization_level= performance_mode= "
        "cudagraph_capture_sizes=... cuda_graph_sizes=... max_cudagraph_capture_size= "
        "max_seq_len_to_capture= kernel_config= attention_backend= attention_config= "
        "moe_backend= linear_backend= ir_op_priority= monokernel enable_flashinfer_autotune "
        "disable_cascade_attn use_fp64_gumbel sparse_indexer_topk_backend= gdn_prefill_backend= "
        "kda_prefill_backend= kda_decode_backend= enable_flash_late_interaction",
        "Tokenmill chooses its own kernels.",
    ),
    Ignored(
        "swap_space= block_size= num_gpu_blocks_override= prefix_caching_hash_algo= "
        "prefix_cache_retention_interval= prefix_match_unit= enable_extensible_kv_cache "
        "disable_hybrid_kv_cache_manager kv_offloading_size= kv_offloading_backend= "
        "kv_sharing_fast_prefill swa_bounded_replay calculate_kv_scales "
        "kv_cache_dtype_skip_layers=... use_v2_block_manager watermark=",
        "The KV cache has one layout, and `--kv-cache-memory` sets its size.",
    ),
    Ignored(
        "cpu_offload_gb= cpu_offload_params=... offload_backend= offload_group_size= "
        "offload_num_in_group= offload_prefetch_step= offload_params=... enable_cumem_allocator",
        "All weights stay on the model's device.",
    ),
    Ignored(
        "enable_chunked_prefill async_scheduling scheduling_policy= scheduler_delay_factor= "
        "num_scheduler_steps= multi_step_stream_outputs preemption_mode= stream_interval= "
        "long_prefill_token_threshold= long_prefill_token_threshold_adaptive "
        "max_num_partial_prefills= max_long_partial_prefills= max_num_scheduled_tokens= "
        "max_num_active_seqs= scheduler_reserve_full_isl prefill_schedule_interval= "
        "disable_async_output_proc",
        "The scheduler always splits long prompts, shares steps fairly and follows `priority`.",
    ),
    Ignored(
        "num_lookahead_slots= ngram_prompt_lookup_max= ngram_prompt_lookup_min=",
        "The engine chooses how long drafts are. They never change a reply.",
    ),
    Ignored(
        "distributed_executor_backend= worker_use_ray disable_custom_all_reduce "
        "enable_expert_parallel all2all_backend= enable_eplb eplb_config= "
        "expert_placement_strategy= enable_ep_weight_filter enable_dbo ubatch_size= "
        "dbo_decode_token_threshold= dbo_prefill_token_threshold= enable_hc_sp "
        "enable_batch_sharded_sampling dcp_comm_backend= dcp_q_replicate "
        "dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size= distributed_timeout_seconds= "
        "cpu_distributed_timeout_seconds= data_parallel_backend= data_parallel_size_local= "
        "dp_sync_interval= disable_nccl_for_dp_synchronization enable_shm_tensor_arena "
        "shm_tensor_arena_slots= shm_tensor_arena_slot_mb= api_server_count= "
        "renderer_num_workers= disable_frontend_multiprocessing tokenizer_pool_size= numa_bind "
        "numa_bind_nodes=... numa_bind_cpus=... watchdog_config=",
        "Tokenmill arranges its own processes.",
    ),
    Ignored(
        "config_format= ignore_patterns=... model_loader_extra_config= pt_load_map_location= "
        "safetensors_load_strategy= safetensors_prefetch_num_threads= "
        "safetensors_prefetch_block_size= max_parallel_loading_workers= use_tqdm_on_load "
        "allow_deprecated_quantization fail_on_environ_validation",
        "Tokenmill finds and reads a checkpoint's files in its own way.",
    ),
    Ignored(
        "reasoning_parser= enable_reasoning",
        "The format of reasoning is recognised from the chat template.",
    ),
    Ignored(
        "guided_decoding_backend= guided_decoding_disable_fallback",
        "Every grammar runs on llguidance.",
    ),
    Ignored(
        "enable_prompt_tokens_details enable_tokenizer_info_endpoint enable_request_id_headers "
        "exclude_tools_when_tool_choice_none enable_metrics",
        "This is always on.",
    ),
    Ignored("max_logprobs=", "A request can ask for up to 20 logprobs."),
    Ignored(
        "uvicorn_log_level= log_level= logging_config= log_config_file= max_log_len= "
        "disable_uvicorn_access_log disable_access_log_for_endpoints= enable_log_outputs "
        "enable_log_deltas log_error_stack aggregate_engine_logging "
        "enable_logging_iteration_details show_hidden_metrics_for_version= otlp_traces_endpoint= "
        "collect_detailed_traces=... kv_cache_metrics kv_cache_metrics_sample= "
        "custom_histogram_buckets= cudagraph_metrics enable_mfu_metrics "
        "enable_server_load_tracking enable_per_request_metrics per_request_spec_decode_metrics= "
        "enable_layerwise_nvtx_tracing ray_workers_use_nsight profiler_config= jit_monitor_mode= "
        "jit_monitor_verbose fingerprint_mode= fingerprint_value=",
        "The log and the metrics have a fixed form, and there is no tracing.",
    ),
    Ignored(
        "disable_fastapi_docs enable_offline_docs h11_max_incomplete_event_size= "
        "h11_max_header_count=",
        "The HTTP server has its own pages and limits.",
    ),
    Ignored(
        "media_io_kwargs= interleave_mm_strings enable_mm_embeds "
        "skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache "
        "enable_mm_processor_stats mm_processor_cache_gb= "
        "mm_processor_cache_type= mm_processor_device= mm_hasher_algorithm= "
        "mm_shm_cache_max_object_size_mb= mm_encoder_tp_mode= mm_encoder_attn_backend= "
        "mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path= "
        "mm_encoder_fp8_scale_save_margin= mm_tensor_ipc= mm_ipc_gpu_memory_gb= "
        "mm_device_do_normalize video_pruning_rate= video_pruning_method=",
        "Tokenmill has one way to prepare and encode images, and reads no video or audio.",
    ),
    Ignored(
        "mamba_config= mamba_backend= mamba_block_size= mamba_cache_mode= mamba_cache_dtype= "
        "mamba_ssm_cache_dtype= mamba_ssu_algorithm= mamba_cache_philox_rounds= "
        "enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint "
        "use_replayssm replayssm_buffer_len= engram_config=",
        "It tunes vLLM's own code for such layers.",
    ),
    Ignored(
        "lora_dtype= lora_extra_vocab_size= lora_target_modules=... fully_sharded_loras "
        "specialize_active_lora max_lora_cls_labels= enable_tower_connector_lora "
        "enable_mixed_moe_lora_format enable_moe_shared_loras",
        "An adapter is applied whole, in 16 bits unless the model has 32, or else it is refused.",
    ),
    Ignored(
        "sleep_mode_backend= sleep_mode_offload_cudagraph sleep_preserve_parameter_names=... "
        "elastic_ep_max_dp_size= data_parallel_supervisor_port= dp_supervisor_probe_interval_s= "
        "dp_supervisor_probe_timeout_s= dp_supervisor_probe_failure_threshold= "
        "cohere_is_reasoning_model cohere_format=",
        "It tunes a feature that is off.",
    ),
)

_ONE_SPLIT = "Split a model over GPUs with `--tensor-parallel-size`."
_NO_SUCH_DATA = "Tokenmill has no such input or output."
_NO_PLUGINS = "Tokenmill runs none of vLLM's plugins."
_USE_PROXY = "Put a reverse proxy in front of the server."

_REFUSED = (
    Refused(
        "pipeline_parallel_size= decode_context_parallel_size= prefill_context_parallel_size= "
        "nnodes=",
        _ONE_SPLIT,
        (1,),
    ),
    Refused(
        "headless master_addr= master_port= node_rank= data_parallel_rank= "
        "data_parallel_start_rank= data_parallel_address= data_parallel_rpc_port= "
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb "
        "enable_elastic_ep enable_fault_tolerance fault_tolerance_config=",
        "Spread replicas over machines with `--replicas` and `--ray-address`.",
    ),
    Refused("device_ids=", "Choose GPUs with `CUDA_VISIBLE_DEVICES`."),
    Refused(
        "kv_transfer_config= kv_events_config= ec_transfer_config= ec_manager_config= "
        "tokens_only mm_encoder_only",
        "An engine shares its cache with no other.",
    ),
    Refused("default_mm_loras= enable_prompt_adapter", "Merge the adapter into the model."),
    Refused(
        "diffusion_config= enable_prompt_embeds "
        "enable_return_routed_experts return_sampling_mask aux_output_config= enable_trace_replay "
        "watermark_config=",
        _NO_SUCH_DATA,
    ),
    Refused(
        "tokenizer_mode=",
        "There is one tokenizer, with the checkpoint's chat template. Leave it out.",
        ("auto", "hf", "mistral", "slow"),
    ),
    Refused("skip_tokenizer_init", "Leave it out. Prompts can still be token ids."),
    Refused("model_impl=", "transformers runs only what the engine cannot.", ("auto", "vllm")),
    Refused("logprobs_mode=", "Logprobs are those of the model's own logits.", ("raw_logprobs",)),
    Refused(
        "hf_config_path= disable_sliding_window",
        "Change the model's configuration with `--hf-overrides`.",
    ),
    Refused(
        "code_revision= model_weights=", "Code and weights come from the model's `--revision`."
    ),
    Refused("quantization_config=", "Use `--quantization`, or name a quantized checkpoint."),
    Refused(
        "structured_outputs_config=",
        "Leave it out. A request's own `structured_outputs` sets the form of its reply.",
        unless_keys=("backend", "disable_fallback", "reasoning_parser"),
    ),
    Refused(
        "guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties",
        "Set `whitespace_pattern` in a request, or `additionalProperties` in its schema.",
    ),
    Refused("reasoning_config=", "The format of reasoning is recognised from the chat template."),
    Refused(
        "enable_sleep_mode enable_nccl_comm_suspend checkpoint_prepare_on_startup "
        "weight_transfer_config=",
        "Weights cannot change in a running engine. `--idle-timeout` frees an idle model.",
    ),
    Refused("worker_cls=", _NO_PLUGINS, ("auto",)),
    Refused(
        "worker_extension_cls= scheduler_cls= model_class_overrides= logits_processors=... "
        "logits_processor_pattern= io_processor_plugin= tool_parser_plugin= "
        "reasoning_parser_plugin= additional_config= tool_server=",
        _NO_PLUGINS,
    ),
    Refused("middleware=", "Wrap `create_app()` in your own ASGI application."),
    Refused("trust_request_chat_template", "Give the server its template with `--chat-template`."),
    Refused("response_role=", "Replies have the role `assistant`.", ("assistant",)),
    Refused("enable_force_include_usage", "Ask with `stream_options.include_usage`."),
    Refused(
        "max_num_queued_reqs= max_num_queued_tokens=",
        "Limit the queue with `--max-concurrent-requests`.",
    ),
    Refused("grpc", "`--grpc-port` serves Triton's gRPC, and not vLLM's."),
    Refused("ssl_cert_reqs=", _USE_PROXY, (0,)),
    Refused("allowed_methods= allowed_headers=", _USE_PROXY, ('["*"]', ["*"])),
    Refused(
        "uds= ssl_ca_certs= ssl_ciphers= enable_ssl_refresh allow_credentials",
        _USE_PROXY,
    ),
)

FLAGS = Table(lambda message, name: LoadError(message), *_HONOURED, *_IGNORED, *_REFUSED)
