"""The graph through which a traced program is read. It knows nothing of jets.

graph      values, nodes and graphs; the evaluator; rewriting
build      from a jaxpr to a graph, and when two nodes are equal
calls      which primitives are calls
families   JAX's other primitives, by their mathematics
constants  the contents of values that follow from literals
origins    which arrays of positions are equal
"""
