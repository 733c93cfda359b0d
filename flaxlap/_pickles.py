"""The names that users' pickles hold. They must load for good, wherever the code lives."""

import sys

from flaxlap._src.algebra.operator import Operator
from flaxlap._src.custom.custom_rules import custom_laplacian
from flaxlap._src.nnx.interceptor import _marked_call
from flaxlap._src.nnx.subclassing import _blank, _Label, _subclass
from flaxlap._src.residuals.fields import MarkedObject, _call_marked_module
from flaxlap._src.transform.explain import Explanation, Row
from flaxlap._src.transform.laplacian import Jet
from flaxlap._src.transform.weights import LowRank

# Doctest finds a class's examples by its `__module__`, or here.
__test__ = {public.__name__: public for public in (Jet, LowRank, custom_laplacian)}

for _public in __test__.values():
    _public.__module__ = "flaxlap"
for _private in (
    _blank,
    _Label,
    _marked_call,
    _call_marked_module,
    _subclass,
    Explanation,
    Row,
    Operator,
    MarkedObject,
):
    _private.__module__ = __name__
# The modules that held them in version 0.1.0.
for _old in (
    "_custom_rules",
    "_explain",
    "_transform",
    "_weights",
    "layers",
    "layers.interceptor",
    "layers.subclassing",
):
    sys.modules[f"flaxlap.{_old}"] = sys.modules[__name__]
