"""The parts that families share. Each names its weights and its cache, and computes with ops."""
