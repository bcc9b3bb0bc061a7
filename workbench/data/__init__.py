"""Reading prompt files and data sets."""
