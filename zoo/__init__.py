"""Models, data and planted faults that the tests and the benchmarks share."""
