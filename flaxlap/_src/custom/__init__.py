"""What users write rules with, and how a rule travels through tracing."""
