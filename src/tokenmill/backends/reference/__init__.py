"""The reference backend: every op in plain numpy, to check families and backends against."""
