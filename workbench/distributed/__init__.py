"""Ranks under ``torchrun``, and sending weights to a sampler."""
