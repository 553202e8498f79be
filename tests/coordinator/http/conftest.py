import pytest


@pytest.fixture(scope="module", params=["trio", "asyncio"])
def loop(request):
    return request.param
