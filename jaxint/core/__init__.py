"""Results, failures, closures and arithmetic that every method shares."""
