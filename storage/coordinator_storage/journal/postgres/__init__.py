"""The Postgres backend. Importing it imports psycopg, which only the `postgres` extra installs."""

from .backend import PostgresBackend

__all__ = ["PostgresBackend"]
