"""What a session keeps: its instance, keys, history, state and delayed messages."""
