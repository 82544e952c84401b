"""What Python adds to a step: `python -m python_overhead`."""
