import asyncio
import functools
import inspect

import pytest

PATIENCE_SECONDS = 30


def on_asyncio(test):
    """Run an async test under asyncio, and fail it if anything reaches the loop's exception handler."""

    @functools.wraps(test)
    def run(*instance, **fixtures):
        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: strays.append(context))
            async with asyncio.timeout(PATIENCE_SECONDS):
                await test(*instance, **fixtures)

        strays = []
        asyncio.run(main())
        assert strays == []

    run.__signature__ = inspect.signature(test)
    del run.__wrapped__
    return run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.db"
