"""Tool calls: each model's format, and the prompt, the grammar and the parser that come from it."""
