"""The dialects that are served. On a shared route, their claims are heard in this order."""

from tokenmill.dialects import ipex, vllm
from tokenmill.dialects.anthropic import routes as anthropic
from tokenmill.dialects.openai import routes as openai
from tokenmill.dialects.tgi import routes as tgi
from tokenmill.dialects.triton import routes as triton

DIALECTS = [
    openai.DIALECT,
    anthropic.DIALECT,
    vllm.DIALECT,
    ipex.DIALECT,
    tgi.DIALECT,
    triton.DIALECT,
]
