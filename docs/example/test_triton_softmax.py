import pytest

torch = pytest.importorskip("torch")
softmax = pytest.importorskip("triton_softmax").softmax


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or pytest --emulate")
def test_it_is_close_to_torch():
    x = torch.randn(3, 100, device="cuda")
    torch.testing.assert_close(softmax(x), x.softmax(1))
