"""Run `python -m benchmarks --help` from the checkout. docs/performance.md has the method."""
