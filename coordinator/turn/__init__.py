"""What a handler can do, on one primitive that records or replays and one that waits."""
