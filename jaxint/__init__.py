"""Integrals, expectations and Bayesian posteriors in JAX."""
