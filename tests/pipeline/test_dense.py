import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robaudit.pipeline.dense import FastDense
from robaudit.pipeline.device import has_bfloat16

CALLS = {
    "linear": lambda x, weight, bias: F.linear(x, weight, bias),
    "no bias": lambda x, weight, bias: F.linear(x, weight, None),
    "named bias": lambda x, weight, bias: F.linear(x, weight, bias=bias),
    "last positions": lambda x, weight, bias: F.linear(x[:1, -2:], weight, bias),
    "one vector": lambda x, weight, bias: F.linear(x[0, 0], weight, bias),
    "part of a weight": lambda x, weight, bias: F.linear(x[..., 1:], weight[:, 1:], bias),
    "addmm": lambda x, weight, bias: torch.addmm(bias, x[0], weight),
    "addmm of a matrix": lambda x, weight, bias: torch.addmm(x[1], x[0], weight),
    "scaled addmm": lambda x, weight, bias: torch.addmm(bias, x[0], weight, alpha=2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@torch.no_grad()
def test_every_product_is_torchs_own_up_to_rounding(name, dtype):
    rounds = dtype == torch.bfloat16
    if rounds and not has_bfloat16(torch.device("cpu")):
        pytest.skip("needs a processor with bfloat16")
    torch.manual_seed(0)
    x, bias, *weights = (
        torch.randn(shape, dtype=torch.float32 if rounds else dtype) for shape in [(3, 5, 260), 260, *[(260, 260)] * 2]
    )
    mode = FastDense()
    for weight in [nn.Parameter(weight / 16) for weight in weights] * 2:
        with torch.autocast("cpu", torch.bfloat16, enabled=rounds):
            expected = CALLS[name](x, weight, bias)
            with mode:
                found = CALLS[name](x, weight, bias)
        torch.testing.assert_close(found, expected, rtol=0, atol=0.07 if rounds else 2e-5)
