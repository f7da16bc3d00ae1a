"""Conditions that tests in several folders share."""

import os

import pytest

needs_concurrent_streams = pytest.mark.skipif(
    os.environ.get("CUDASIM_SERIAL") == "1", reason="all streams share one hardware queue"
)
