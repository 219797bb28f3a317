"""KServe v2, as the Triton Inference Server speaks it for vLLM and TensorRT-LLM."""
