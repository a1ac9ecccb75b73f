import pytest

from tests.chat.speaker import ALL_MARKERS, Speaker


@pytest.fixture(scope="session", params=[ALL_MARKERS, []], ids=["marker tokens", "plain text"])
def speaker(request, tmp_path_factory):
    return Speaker(tmp_path_factory.mktemp("speaker"), request.param)
