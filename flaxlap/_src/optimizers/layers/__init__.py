"""Finds a model's layers in its program, and reads off their rows. It knows no library's classes.

A layer's row is an input a, with the gradient g at the layer's output. A sample's gradient by the kernel is
the sum of a g^T over its rows.

opening   builds the graph, with calls inlined and with the bodies of loops and branches in view
graph     that graph, with what reads each value and what each depends on
products  the primitives that can be a layer
views     what is done to a parameter on its way to a product
blocks    how a kernel's entries make a stack of matrices
uses      how one product uses a kernel and a bias
finder    sorts the parameters into layers and the rest
rows      runs the graph on a batch, for the layers' rows
"""
