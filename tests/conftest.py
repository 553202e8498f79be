"""Fixtures that every part of the suite shares."""

import pytest


@pytest.fixture(params=["memory", "sqlite"])
def database(request, tmp_path):
    """The name of an empty database, once for each backend."""
    return ":memory:" if request.param == "memory" else str(tmp_path / "test.db")


@pytest.fixture(params=["sqlite"])
def durable_database(request, tmp_path):
    """Like `database`, for the backends that can be closed and opened again."""
    return str(tmp_path / "test.db")
