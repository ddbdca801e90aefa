"""Estimators that average over random or quasi-random points."""
