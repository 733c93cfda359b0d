"""Jets, their structured Jacobians, the metric, and the jaxpr interpreter."""
