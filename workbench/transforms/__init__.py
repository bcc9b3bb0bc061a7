"""Ready-made transforms."""
