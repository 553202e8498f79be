"""The life of a submission, from admission to its one outcome."""
