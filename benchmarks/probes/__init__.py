"""Measurements of the coordinator alone."""
