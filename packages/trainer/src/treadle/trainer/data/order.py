"""Which prompt comes when."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np


class PromptOrder:
    """The prompts, epoch after epoch. A draw's number alone gives its prompt, so it is all the state."""

    def __init__(self, prompts: Sequence[Any], *, shuffle: bool, seed: int) -> None:
        self.prompts = prompts
        self._seed = seed if shuffle else None
        self._epoch, self._order = -1, np.arange(len(prompts))

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, draw: int) -> Any:
        epoch, index = divmod(draw, len(self))
        if self._seed is not None and epoch != self._epoch:
            self._epoch, self._order = (
                epoch,
                np.random.default_rng([self._seed, epoch]).permutation(len(self)),
            )
        return self.prompts[self._order[index]]

    def fingerprint(self) -> str:
        """Changes if a prompt does, or their number or their places."""
        digest = hashlib.sha256()
        for prompt in self.prompts:
            digest.update(prompt.tokens.tobytes() + b"\xff" * 4)
            for image in prompt.images:
                digest.update(image if isinstance(image, bytes) else image.name.encode(errors="replace"))
        return digest.hexdigest()
