"""The primitive rules. Importing this package registers them; where several apply, the later one leads."""

import importlib

for _family in (
    *("generic", "pointwise", "shapes", "reductions", "gathers", "scatters", "products", "windows"),
    *("control_flow", "custom_derivatives", "linalg", "softmax", "spelled_attention", "pass_through"),
):
    importlib.import_module(f"{__name__}.{_family}")
