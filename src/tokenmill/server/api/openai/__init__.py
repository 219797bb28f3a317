"""OpenAI's API, with the extensions that vLLM's clients expect."""
