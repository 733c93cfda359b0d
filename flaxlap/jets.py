"""What a rule does with its jets.

In a rule, each argument that depends on the input is an opaque jet with `value`, `shape`, `ndim` and
`dtype`. Each function here also takes plain arrays, as constants.
"""

from flaxlap._src.custom.jets import add_to_laplacian, apply, elementwise, inner, is_jet, linear

__all__ = ["add_to_laplacian", "apply", "elementwise", "inner", "is_jet", "linear"]
