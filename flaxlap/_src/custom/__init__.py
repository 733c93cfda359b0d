"""The functions that users write rules with, and the marks that carry a rule through tracing."""
