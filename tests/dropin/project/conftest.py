import torch

assert torch.cuda.is_available(), "a conftest.py must see the GPU"
