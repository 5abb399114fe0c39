"""Whole federations as processes on one machine, for `make cluster`, the tests and the benchmarks."""
