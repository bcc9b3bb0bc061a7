"""Collectors, the trainer, evaluation and run folders."""
