"""The command line, the servers and the benchmarks."""
