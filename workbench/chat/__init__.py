"""Conversations, their tokens, and the contract between an env and a policy."""
