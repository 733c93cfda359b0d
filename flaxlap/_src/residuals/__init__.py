"""Runs a residual that is written with nested autodiff as one forward pass over each field.

one_pass    the transform: it traces, rewrites and evaluates, and traces again if a call is left to autodiff
fields      the marks on functions and modules, and what a marked call does while a residual is traced
copying     calls on copies of NNX modules
tensors     the primitive that stands for a field's derivatives, with its rules for JAX's transforms
reading     from the residual's jaxpr to a graph, in which equal steps are one
passes      the calls that share a field and a point, and the node that computes them together
moves       where an operation puts the elements of its operands
elements    plain arrays, seen element by element
sums        arrays whose elements are sums of a field's derivatives, and their arithmetic
following   which nodes are linear in the derivatives, and the sums that leave them
operators   the operators in those sums
assembly    the code that puts the sums together from the operators' values
weighted    second derivatives that meet traced coefficients in one sum, as tr(W H)
rewriting   the choice between those ways, and the new graph
work        whether a pass is less work than the nested autodiff that it replaces
"""
