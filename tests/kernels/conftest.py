import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads(same_threads):
    """`make test` runs each process on one thread, but a data race in a kernel needs two."""
    torch.set_num_threads(2)
