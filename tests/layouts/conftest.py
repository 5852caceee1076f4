import pytest

pytest.register_assert_rewrite("tests.layouts.common")

from tests.lab import Lab  # noqa: E402
from tests.layouts.common import SETTINGS  # noqa: E402


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("one")).alone(**SETTINGS)
