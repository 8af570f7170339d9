import pytest
import torch

from moekit.backends.triton.availability import interpreted

if interpreted():
    from tests.kernels.interpreter import mend

    mend()


@pytest.fixture(params=["cpu" if interpreted() else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where kernels run. test_interpreter.py starts the process in which that is the CPU."""
    return request.param


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """A kernel that reads what nothing wrote gets NaN, or an index far out of range."""

    def poisoned(allocate):
        def call(*arguments, **options):
            tensor = allocate(*arguments, **options)
            if tensor.dim() and tensor.is_contiguous() and not tensor.is_meta:
                tensor.view(torch.uint8).fill_(0x7F if tensor.dtype == torch.int32 else 0xFF)
            return tensor

        return call

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
