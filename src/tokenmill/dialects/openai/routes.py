"""All of the dialect's routes."""

from fastapi import APIRouter

from tokenmill.dialects.openai import chat, completions, models, tokens

router = APIRouter()
for _module in (chat, completions, models, tokens):
    router.include_router(_module.router)
