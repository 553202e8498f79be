import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def target(request):
    """Where a fixture is copied to, unless it stays a file."""
    return request.getfixturevalue("postgres_database") if request.param == "postgres" else None
