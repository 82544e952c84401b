import pytest
import torch

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: skipped without a GPU")
    config.addinivalue_line("markers", "prefers_gpu: runs on a GPU if there is one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The default device during the test."""
    with torch.device(request.param):
        yield request.param
