"""Contract suites that anyone can run on a backend. They need pytest."""
