"""Turns a request into a job: chat templates, tokenizing and grammars."""
