"""Distributions to draw from, and the sets they live on."""
