import pytest

from .machine import Machine


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "test.db")
    yield machine
    machine.disk.unregister()
