"""Tests of the build tools, the wheel and `pip install`."""
