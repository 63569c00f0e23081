"""Benchmarks, and the plain baseline that they and the tests compare against."""
