import pytest
import torch

from lowbit import Progress
from lowbit.workers import Task, choose_device, run_tasks


@pytest.mark.gpu
def test_job_after_job_leaves_no_more_on_the_gpu():
    device = choose_device("cuda")
    matrix, before = torch.ones(64, 64, device=device), torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    for _ in range(40):
        assert run_tasks([Task(lambda: int((matrix @ matrix)[0, 0]), 1)], device, Progress()) == [64]
    assert torch.cuda.memory_allocated() - before < 256 << 20  # cuBLAS would take 32 MiB for each new stream
