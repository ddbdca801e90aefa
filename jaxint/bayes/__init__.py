"""A posterior and its evidence from a log joint density."""
