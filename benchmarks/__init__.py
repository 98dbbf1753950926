"""dali_mix beside its peers. Run `python -m benchmarks --help`."""
