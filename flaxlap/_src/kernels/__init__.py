"""The fused operations: one folder each, with an XLA reference beside the native sources."""
