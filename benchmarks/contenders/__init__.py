"""Each contender's `measure` runs one workload and returns its figures."""
