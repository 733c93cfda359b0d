"""The few operations in which `forward_laplacian` and `derivatives` differ. Rules are written in these."""

import abc
from collections.abc import Callable, Sequence

import jax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.taylor import Orders
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.push_forward import Linearised
from flaxlap._src.interpret.slopes import Slopes


class JetAlgebra(abc.ABC):
    """Says what becomes of the derivatives under anything but a linear map, which treats them all alike."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of directions that the slots of a Jacobian can name."""

    @property
    @abc.abstractmethod
    def order(self) -> int:
        """The highest order among the derivatives."""

    @property
    @abc.abstractmethod
    def metric(self) -> Metric | None:
        """W, if the jets carry a Laplacian. Closed forms, restarts and neighbour lists need it."""

    @abc.abstractmethod
    def crossed(self, a: JetArray, b: JetArray, kernels: str) -> Derivatives:
        """Returns the terms of the product rule for a * b in which both factors are differentiated."""

    @abc.abstractmethod
    def contracted(self, a: JetArray, b: JetArray, product: Contraction) -> Derivatives:
        """Returns the same terms for a product that sums over some axes."""

    @abc.abstractmethod
    def unit(self, x: jax.Array, jacobian: Jacobian, change: Callable[[], jax.Array]) -> MaybeArray:
        """Returns the unit in which to differentiate an elementwise g at x, so that nothing leaves the range.

        `change` computes x g'(x). `jacobian` is that of x, and empty if it is not known yet.
        """

    @abc.abstractmethod
    def compose(self, slopes: Slopes, x: JetArray, kernels: str) -> JetArray:
        """Returns the jet of g(x) for an elementwise g, from the derivatives of g."""

    @abc.abstractmethod
    def series(self, jets: Sequence[JetArray], derivative: Callable[[Orders], MaybeArray]) -> Derivatives:
        """Returns the derivatives of an elementwise function of several `jets`, from its partial derivatives.

        The jets have one shape and dtype. `derivative` gives None for a partial derivative that is zero.
        """

    @abc.abstractmethod
    def push_forward(self, function: Linearised) -> list[JetArray]:
        """Returns the jets of the results of any function, from its `jvp`."""
