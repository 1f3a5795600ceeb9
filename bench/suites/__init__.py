"""Benchmark suites of throughput.py."""
