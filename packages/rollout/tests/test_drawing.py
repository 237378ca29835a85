import types

import numpy as np
import pytest
import torch

from treadle.protocol import Sampling
from treadle.rollout.native.drawing import draw


@pytest.mark.parametrize("vocabulary", [1, 7, 256, 257, 1024, 1300])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_token_is_where_its_chance_falls_in_the_cumulative_distribution(vocabulary, temperature):
    random = np.random.default_rng(vocabulary)
    logits = 3 * random.standard_normal((500, vocabulary))
    logits[:, 1:][random.random((500, vocabulary - 1)) < 0.5] = -np.inf
    logits[::2, 200:600] = -np.inf  # a whole stretch
    logits[::3, 768:] = -np.inf
    numbers = np.r_[[0.0] * 6, [1 - 2**-53] * 6, random.random(488)]
    sampling = Sampling(temperature=temperature)
    jobs = [
        types.SimpleNamespace(sampling=sampling, random=types.SimpleNamespace(random=number.item))
        for number in numbers
    ]
    tokens, logp = draw(torch.tensor(logits).float(), jobs)

    probs = np.exp(logits / temperature)
    probs /= probs.sum(1, keepdims=True)
    own, above = probs[range(500), tokens], probs.cumsum(1)[range(500), tokens]
    assert (above - own - 1e-6 < 1 - numbers).all()
    assert (1 - numbers < above + 1e-6).all()
    np.testing.assert_allclose(logp, np.log(own), atol=1e-5)
