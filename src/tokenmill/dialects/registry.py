"""The dialects that are served."""

from tokenmill.dialects.dialect import Dialect

DIALECTS: list[Dialect] = []
