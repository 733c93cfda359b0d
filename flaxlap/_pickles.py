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

# A pickle names a class or a function by its `__module__`, so each is given one that will never change.
# Doctest then no longer finds their examples in the files that define them, and `__test__` lists them for it.
__test__ = {public.__name__: public for public in (Jet, LowRank, custom_laplacian)}

for _public in __test__.values():
    _public.__module__ = "flaxlap"

# These are not exported by `flaxlap`, so pickles find them in this module.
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

# Pickles from version 0.1.0 name the modules that held these objects then. This one answers in their place.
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
