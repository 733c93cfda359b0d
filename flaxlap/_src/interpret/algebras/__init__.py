"""What jets carry, and how that combines: a Jacobian and a Laplacian, or the derivatives of a span."""
