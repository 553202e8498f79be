"""`coordinator demo`: a real daemon is killed in mid-turn, and its successor finishes the work."""
