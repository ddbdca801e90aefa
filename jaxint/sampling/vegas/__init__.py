"""VEGAS: importance sampling over a box, through a separable map that is trained first."""
