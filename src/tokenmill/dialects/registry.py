"""The dialects that are served."""

from tokenmill.dialects.dialect import Dialect
from tokenmill.dialects.openai import routes as openai
from tokenmill.dialects.triton import routes as triton

DIALECTS: list[Dialect] = [openai.DIALECT, triton.DIALECT]
