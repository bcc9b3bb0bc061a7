"""Prompt files, built-in tasks and answer checking."""
