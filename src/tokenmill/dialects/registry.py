"""The dialects that are served."""

from tokenmill.dialects.dialect import Dialect
from tokenmill.dialects.openai import routes as openai

DIALECTS: list[Dialect] = [openai.DIALECT]
