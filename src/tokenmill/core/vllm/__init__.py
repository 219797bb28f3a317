"""What becomes of each of vLLM's flags and keywords. docs/from-vllm.md shows these tables."""
