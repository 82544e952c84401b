"""Real training problems for the benchmarks: a text, and small models that learn it."""
