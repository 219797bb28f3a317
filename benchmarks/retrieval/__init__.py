"""Embedding and reranking speed, beside sentence-transformers, ONNX Runtime and OpenVINO."""
