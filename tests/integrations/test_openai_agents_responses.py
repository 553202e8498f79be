"""The shared promises that depend on the provider's API, once more through the Responses API."""

import pytest

from . import test_promises
from .responses_provider import ResponsesProvider


@pytest.fixture
def framework():
    return "openai_agents_responses"


@pytest.fixture
def provider():
    return ResponsesProvider()


test_an_abort = test_promises.test_an_abort_leaves_a_history_that_the_provider_accepts
test_events = test_promises.test_events_stream_as_they_happen_in_one_shape
test_a_follow_up = test_promises.test_a_follow_up_joins_before_the_next_request
