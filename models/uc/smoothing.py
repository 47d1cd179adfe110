"""This module smooths probabilities along the capture order, because disease comes in runs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def smooth(probabilities: Sequence[float], prevalence: float, persistence: float) -> NDArray[np.float64]:
    """Return each image's probability given its whole examination, by the forward-backward algorithm.

    With chance `persistence` an image has its predecessor's state; otherwise its state is drawn afresh.
    """
    prior = prevalence / (1 - prevalence)
    own = np.clip(probabilities, 1e-6, 1 - 1e-6)
    odds = own / (1 - own)

    def support(sequence: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the factor by which the images before each one change its odds."""
        factors = np.ones(len(sequence))
        for index in range(1, len(sequence)):
            before = sequence[index - 1] * factors[index - 1]
            expected = persistence * before / (1 + before) + (1 - persistence) * prevalence
            factors[index] = expected / (1 - expected) / prior
        return factors

    posterior = odds * support(odds) * support(odds[::-1])[::-1]
    return np.asarray(posterior / (1 + posterior))
