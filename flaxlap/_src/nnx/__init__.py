"""The support for Flax NNX: layers, their rules, and the interceptor that marks their calls.

Only `layers` and `stock_rules` import NNX as they load.
"""
