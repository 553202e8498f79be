"""The calls that a turn has recorded, and those that it is waiting on."""
