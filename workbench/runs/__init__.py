"""The run folder: metrics, checkpoints, provenance and diagnosis."""
