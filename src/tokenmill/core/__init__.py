"""The types and settings that every other package shares."""
