import pytest

from benchmarks import log_messages
from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("message", "package"),
    [
        # "model" is the start of the artifact's file name.
        (log_messages.ARTIFACT_EXCLUDED.removesuffix("model") + "{", "export"),
        (log_messages.TARGET_SKIPPED, "export/runtime"),
        (log_messages.GRAPH_EVICTED, "export/runtime"),
        (log_messages.RELOAD_SUCCEEDED, "service/engine"),
    ],
)
def test_log_message_exists_in_source(message, package):
    """A benchmark's assertion that a message is absent would always pass if the message were reworded."""
    assert any(f'"{message}' in path.read_text() for path in (ROOT / package).rglob("*.py"))
