"""Rollouts, buffers and transforms on Ray."""
