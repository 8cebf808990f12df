"""What tests need from outside the repository. In CI its absence is a failure."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("BOXFORGE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def data_file(name):
    if not (DATA / name).exists():
        missing(f"the test data is not in {DATA}; set BOXFORGE_TEST_DATA")
    return DATA / name
