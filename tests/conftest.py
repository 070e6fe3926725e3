import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported
pytest.register_assert_rewrite("support")
pytest_plugins = ["support.commands"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPWELL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
