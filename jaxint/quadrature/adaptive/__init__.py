"""Integrals to a tolerance: over a range, to many limits, and over a box."""
