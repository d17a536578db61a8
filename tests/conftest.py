import os

import pytest

os.environ["MINIDYNAMO_STRICT"] = "1"

import minidynamo


@pytest.fixture(autouse=True)
def fresh_compiler():
    minidynamo.reset()
