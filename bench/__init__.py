"""Benchmarks of jaxrkhs beside other libraries. See `python -m bench --help`."""
