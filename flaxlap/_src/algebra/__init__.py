"""Jets, and the Jacobians and metrics that they are made of."""
