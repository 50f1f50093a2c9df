import pytest
import torch

from tests.kernels.harness import ON_CPU, ON_GPU, backend_named, from_cpu, table_of


@pytest.fixture(params=["reference", *ON_CPU, "simulated", ON_GPU])
def backend(request):
    return backend_named(request.param)


@pytest.fixture
def kernels(backend):
    """Each backend's table in turn, the definitions' too. It takes tensors on the CPU."""
    return from_cpu(table_of(backend), backend.device)


@pytest.fixture
def threads():
    """Sets the number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
