"""Schedules: their rows, and the times that they name."""
