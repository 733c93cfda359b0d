"""The primitive rules, one file for each family. Importing this package registers them and the groups'."""

from flaxlap._src.interpret import groups as groups
from flaxlap._src.rules import control_flow as control_flow
from flaxlap._src.rules import custom_derivatives as custom_derivatives
from flaxlap._src.rules import gathers as gathers
from flaxlap._src.rules import linalg as linalg
from flaxlap._src.rules import pointwise as pointwise
from flaxlap._src.rules import reductions as reductions
from flaxlap._src.rules import scatters as scatters
from flaxlap._src.rules import staged as staged
from flaxlap._src.rules import windows as windows
