"""Rejection sampling: the bound, the loop that accepts, and the draws."""
