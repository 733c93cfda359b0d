"""The NNX interceptor. Importing this package registers the rules of Flax's own layers."""

from flaxlap._src.nnx import attention, linear, normalization

__all__ = ["attention", "linear", "normalization"]
