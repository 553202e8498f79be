"""Who can be reached, under which name, and what became of each message sent to them."""
