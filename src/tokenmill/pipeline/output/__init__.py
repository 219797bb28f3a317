"""Turns a job's updates into events: detokenizing, stop strings and parsing."""
