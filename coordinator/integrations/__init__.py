"""Agents of other frameworks, made durable. Each module needs the extra of its name."""
