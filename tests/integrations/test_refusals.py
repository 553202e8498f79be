"""The verdict on errors as clients and frameworks raise them. `test_promises.py` has its effect."""

import socket

import httpx
import pytest

from coordinator import InvalidInput
from coordinator.integrations._refusals import Outage, Refusal, verdict_on
from coordinator_storage.errors import classes_of


class Unreadable(ConnectionError):
    def __str__(self):
        raise ValueError


def error_with(**fields):
    error = Exception()
    vars(error).update(fields)
    return error


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("bio_policy", Refusal),
        ("content_filter", Refusal),
        ("context_length_exceeded", Refusal),
        ("image_too_large", Refusal),
        ("invalid_prompt", Refusal),
        ("insufficient_quota", Outage),
        ("rate_limit_exceeded", Outage),
        ("server_error", Outage),
        ("server_is_overloaded", Outage),
        ("service_unavailable_error", Outage),
        ("vector_store_timeout", Outage),
        ("unheard_of", None),
    ],
)
def test_a_code_counts_in_a_field_and_in_the_text(code, verdict):
    fields = "code", "type", "provider_error_code", "provider_error_type"
    errors = [error_with(**{field: code}) for field in fields]
    errors += [ValueError(f"{code}: no"), ValueError(f"ResponseError(code='{code}', message='no')")]
    assert [verdict_on(error) for error in errors] == [verdict] * len(errors)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (error_with(status_code=401, code="invalid_api_key"), Outage),
        (error_with(code="rate_limit_exceeded", type="invalid_request_error"), Outage),
        (error_with(response=httpx.Response(503)), Outage),
        (error_with(response=httpx.Response(200), code="invalid_image"), Refusal),
        (ConnectionResetError(), Outage),
        (socket.gaierror(), Outage),
        (ValueError("the image had a timeout"), None),
        (InvalidInput("timeout: must be a number"), None),
        (Unreadable(), Outage),
    ],
)
def test_the_surest_sign_decides(error, verdict):
    assert verdict_on(error) is verdict


def test_the_verdicts_keep_the_names_that_stored_failures_have():
    names = [classes_of(kind("", [ValueError()]))[0] for kind in (Refusal, Outage)]
    assert names == [
        "coordinator.integrations._refusals.Refusal",
        "coordinator.integrations._refusals.Outage",
    ]
