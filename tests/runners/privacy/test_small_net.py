import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from robaudit.runners.privacy.membership.small_net import SmallNet


@pytest.mark.parametrize("shape", [(5, 200), (1, 4, 200)])
def test_it_learns_what_torch_learns_from_the_same_start(shape):
    """The records fit one batch, so that their order does not matter."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    member = x.reshape(-1, 200).sum(0) > rng.standard_normal(200)
    net = SmallNet(len(x), x.ndim == 3, rng)
    layers = [[torch.tensor(part, requires_grad=True) for part in (matrix, bias[:, 0])] for matrix, bias in net.layers]

    def logits():
        hidden = F.linear(F.linear(torch.tensor(x.T), *layers[0]).tanh(), *layers[1]).tanh()
        if x.ndim == 3:
            hidden = F.linear(hidden.mean(1), *layers[2]).tanh()
        return F.linear(hidden, *layers[-1])[:, 0]

    optimizer = torch.optim.AdamW([part for layer in layers for part in layer], weight_decay=1.0)
    for step in range(60):
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * (step + 0.5) / 60))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits(), torch.tensor(member).float()).backward()
        optimizer.step()
    net.fit(x, member, rng)
    assert net.logits(np.concatenate([x, x], -1)) == pytest.approx(logits().repeat(2).detach().numpy(), abs=1e-3)
