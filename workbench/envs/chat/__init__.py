"""Conversations as an env, with prompts and tools."""
