"""Each function is correct if `waits` is set, and races otherwise."""

import kernels
import pytest
import torch

import workbench as wb


def ones(*shape):
    return torch.ones(shape or 100, device="cuda")


def kernel_after_torch(side, waits):
    x = ones()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        kernels.scale(x, 2.0)


def torch_after_kernel(side, waits):
    with torch.cuda.stream(side):
        y, done = kernels.scale(ones(), 2.0), side.record_event()
    if waits:
        done.wait()
    assert y.sum() == 200


def input_overwritten(side, waits):
    x = ones()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        kernels.scale(x, 2.0)
    if waits:
        side.synchronize()
    x[10:20] = 0


def columns_overlap(side, waits):
    x = ones(8, 8)
    side.wait_stream(torch.cuda.current_stream())
    x[:, :4].mul_(2)
    with torch.cuda.stream(side):
        x[:, 4 if waits else 3 :] += 1


def download_read_early(side, waits):
    y = ones().to("cpu", non_blocking=True)
    if waits:
        torch.cuda.current_stream().synchronize()
    assert y.sum() == 100


def upload_refilled_early(side, waits):
    staged = torch.ones(100).pin_memory()
    x = staged.cuda(non_blocking=True)
    if waits:
        x[0].item()
    staged.zero_()


def result_fetched_in_another_stream(side, waits):
    with torch.cuda.stream(side):
        y = ones() + 1
        if waits:
            y.cpu()
    y.tolist()


REPORTS = {
    kernel_after_torch: r"load of x\[0\] races with torch's ones, which writes it.*wait_stream",
    torch_after_kernel: r"torch's sum reads .*races with the kernel scale_kernel, which writes it",
    input_overwritten: r"torch's setitem writes .*the kernel scale_kernel, which reads it",
    columns_overlap: r"writes a tensor of torch.float32\[8, 5\], and races with torch's mul",
    download_read_early: r"torch's sum reads .*torch's to, which writes it. Synchronise",
    upload_refilled_early: r"torch's zero writes .*torch's cuda, which reads it",
    result_fetched_in_another_stream: r"torch's tolist reads .*torch's add",
}


@pytest.mark.parametrize("case", REPORTS)
def test_it_races_unless_it_waits(case):
    case(torch.cuda.Stream(), waits=True)
    torch.cuda.synchronize()
    with pytest.raises(wb.KernelFault, match=f"(?s)^race.*{REPORTS[case]}.*(check_streams|kernels).py"):
        case(torch.cuda.Stream(), waits=False)
    torch.cuda.synchronize()


def test_streams_that_share_only_what_they_read_do_not_race():
    """Their temporaries reuse each other's addresses here, which torch's allocator would not do."""
    x, streams = ones().requires_grad_(), [torch.cuda.Stream() for _ in range(3)]
    for stream in streams * 3:
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            loss = (kernels.scale(x.detach() * 2, 2.0) * x).sum()
    torch.zeros_like(loss.view(1)), loss.shape, loss.contiguous()
    loss.backward()
    assert x.grad.sum() == 400
