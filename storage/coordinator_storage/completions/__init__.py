"""Dispatches of work to others, and the notice that is owed when they finish."""
