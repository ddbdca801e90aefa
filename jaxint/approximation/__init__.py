"""Mode finding and Laplace's approximation."""
