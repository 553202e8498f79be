import pytest

from .relay import Relay


@pytest.fixture
def relay(postgres_server):
    with Relay(postgres_server) as relay:
        yield relay
