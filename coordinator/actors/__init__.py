"""One actor for each session. It knows the lifecycle of a submission, and nothing else."""
