import shutil

import pytest
import trio

from .scene import open_scene


@pytest.fixture(scope="package")
def _original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene")

    async def make():
        async with open_scene(folder / "live.db") as (hub, ids):
            await hub.backup(folder / "scene.db")
            return ids

    return folder / "scene.db", trio.run(make)


@pytest.fixture
def scene(_original, tmp_path):
    """A file as the scene's owner would leave it if it were killed."""
    return shutil.copy(_original[0], tmp_path / "scene.db")


@pytest.fixture
def ids(_original):
    return _original[1]
