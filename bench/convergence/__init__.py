"""Trains the same models with 8-bit and with 32-bit state. See docs/convergence.md."""
