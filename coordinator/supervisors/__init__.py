"""Tasks with one job each, which sleep until something is due."""
