"""The dialects that are served. On a shared route, their claims are heard in this order."""

from tokenmill.server.api import ipex, vllm
from tokenmill.server.api.anthropic import routes as anthropic
from tokenmill.server.api.ollama import routes as ollama
from tokenmill.server.api.openai import routes as openai
from tokenmill.server.api.pooling import tei
from tokenmill.server.api.tgi import routes as tgi
from tokenmill.server.api.triton import routes as triton

DIALECTS = [
    openai.DIALECT,
    anthropic.DIALECT,
    vllm.DIALECT,
    ipex.DIALECT,
    tei.DIALECT,
    tgi.DIALECT,
    triton.DIALECT,
    ollama.DIALECT,
]
