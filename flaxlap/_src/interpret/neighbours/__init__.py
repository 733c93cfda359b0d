"""Keeps Jacobians sparse when the positions of a gather or a scatter are only known at run time.

A term's index is a NumPy array that names the direction of each slot. A traced neighbour list hides these
directions while tracing, and two devices stand in for them.

An alias is a name for a direction that a traced table looks up. A gather at traced positions gives its
result's slots aliases, so the index stays in NumPy, and the usual rules and kernels work on it.

An edge carries one update of a scatter at traced positions, such as `segment_sum`. Any number of updates may
arrive in one row, so no fixed number of slots would hold them. Their derivatives stay on the edges instead,
with a traced row and traced directions.

aliases      the table of aliases, and the metric that reads it
edges        derivatives that are stored on edges, and the jets that have them
gathers      when a gather makes aliases, and which
scatters     how a scatter makes edges
dispatch     runs any node whose operands may have aliases or edges
on_edges     runs a node on jets with edges
row_axes     which axes a node treats row by row, and which it mixes
determinant  the log-determinant of matrices with aliases or edges

This file imports nothing, because `interpret.context` imports `aliases` and most of the others import it.
"""
