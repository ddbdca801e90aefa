"""Derivatives of sampled answers: pathwise, by scores, and across jumps."""
