"""Fixed rules, Gauss rules, adaptive quadrature and cubature."""
