"""Flax NNX: the interceptor and the layer rules. Only `layers` and `stock_rules` import NNX as they load."""
