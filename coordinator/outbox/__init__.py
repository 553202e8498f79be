"""Whatever a commit owes to another session or to the outside world."""
