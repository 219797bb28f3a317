"""Between requests and token ids: tokenizer, chat templates, detokenizer, stop strings."""
