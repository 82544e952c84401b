import pytest
import torch

pytest.register_assert_rewrite("support")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """The default device during the test."""
    with torch.device(request.param):
        yield request.param
