"""Finds a model's layers in its program, and reads off their rows. It knows no library's classes.

A layer's row is an input a with the gradient g at its output. A sample's gradient by the kernel is the sum
of a g^T over its rows.
"""
