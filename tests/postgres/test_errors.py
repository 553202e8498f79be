"""What goes wrong at open is said clearly, and never with the password."""

import logging
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from coordinator_storage import InvalidInput, Unavailable, open_store

from ..postgres_server import execute

SECRET = "hunter2"


@pytest.fixture
def refusal(caplog, tmp_path, monkeypatch):
    """Open a database that must be refused, and check everything that could be shown."""
    caplog.set_level(logging.DEBUG)
    monkeypatch.chdir(tmp_path)

    async def refusal(database, error_type, complaint, **options):
        with pytest.raises(error_type, match=complaint) as caught:
            async with open_store(database, **options):
                pass
        assert caught.value.__cause__ is None and caught.value.__context__ is None
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text

    return refusal


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("postgresql://ann:x@SECRET@/app?host=FOLDER", "@ in the wrong place"),
        ("postgresql://ann:x/SECRET@/app?host=FOLDER", "@ in the wrong place"),
        ("postgresql://?host=FOLDER&password=SECRET@x", "@ in the wrong place"),
        ("postgresql://ann:SECRET%zz@/app?host=FOLDER", "malformed"),
        ("postgresql://ann:SECRET%ff@/app?host=FOLDER", "malformed"),
        ("postgresql://ann:SECRET\ud800@/app?host=FOLDER", "malformed"),
        ("postgresql://ann:SECRET@/app?host=FOLDER\0", "malformed"),
        ("postgresql:///app?host=FOLDER&password=x&SECRET", "malformed"),
        ("postgresql://ann:SECRET@/app?host=FOLDER&colour=red", "unknown parameter"),
        ("postgresql://ann:SECRET/app?host=FOLDER", "port is not a number"),
        ("postgresql://ann:SECRET@/app?host=FOLDER&port=65536", "port is not a number"),
        ("postgresql://ann:SECRET@/app?host=FOLDER&takeover_after=nan", "from 1 to 3600"),
        ("postgresql://ann:SECRET@/app?host=FOLDER&takeover_after=", "from 1 to 3600"),
        ("postgresql+psycopg://ann:SECRET@/app?host=FOLDER", "starts with postgresql://"),
        ("postgresql:/ann:SECRET@/app?host=FOLDER", "starts with postgresql://"),
        ("mysql://ann:SECRET@/app?host=FOLDER", "starts with postgresql://"),
        ("host=FOLDER password=SECRET", "starts with postgresql://"),
    ],
    ids=ascii,
)
async def test_a_wrong_url_is_refused_without_being_quoted(refusal, tmp_path, url, complaint):
    await refusal(url.replace("SECRET", SECRET).replace("FOLDER", str(tmp_path)), InvalidInput, complaint)


async def test_a_url_mangled_into_a_path_is_not_quoted(refusal, tmp_path):
    await refusal(Path(f"postgresql://ann:{SECRET}@/app?host={tmp_path}"), InvalidInput, "must be a string")


@pytest.mark.parametrize("namespace", ["", 'a"; drop schema x', "é", "n" * 51, "a\n", 7])
async def test_a_namespace_is_a_short_plain_name(refusal, tmp_path, namespace):
    url = f"postgresql:///app?host={tmp_path}"
    await refusal(url, InvalidInput, "namespace must be", namespace=namespace)


@pytest.mark.parametrize("read_only", [False, True])
async def test_an_unreachable_server_is_named(refusal, tmp_path, read_only):
    url = f"postgres://ann:{SECRET}@/app?host={tmp_path}"
    await refusal(url, Unavailable, f"cannot connect to .* app at {tmp_path}", read_only=read_only)


async def test_a_role_needs_only_its_password_and_a_schema(refusal, postgres_database):
    execute(postgres_database, f"create role ann login password '{SECRET}'")
    url = f"{postgres_database}&user=ann&password={SECRET}"
    await refusal(f"{url}0", Unavailable, "password authentication failed")
    await refusal(f"{url}&dbname=absent", Unavailable, '"absent" does not exist')
    await refusal(url, Unavailable, "permission denied for database")
    execute(postgres_database, "create schema coordinator_default authorization ann")
    async with open_store(url) as store:
        address = (await store._source()).backend._address
        assert SECRET not in f"{address} {address!r}"


WITHOUT_THE_EXTRA = """
import sys, trio
from coordinator_storage import InvalidInput, open_store
assert "psycopg" not in sys.modules
sys.modules["psycopg"] = None
async def main():
    try:
        async with open_store(sys.argv[1]):
            pass
    except InvalidInput as error:
        print(error)
trio.run(main)
"""


def test_psycopg_is_loaded_only_for_a_url_and_its_absence_names_the_extra(tmp_path):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, f"postgresql:///app?host={tmp_path}"]
    assert "pip install 'session-coordinator[postgres]'" in subprocess.check_output(command, text=True)
