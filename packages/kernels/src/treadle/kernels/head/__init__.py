"""The fused output head: log-probs and entropy from hidden states, without ever holding all the logits."""

from treadle.kernels.head.autograd import head_loss, token_stats
from treadle.kernels.head.spec import Head, TokenStats, VocabSplit

__all__ = ["Head", "TokenStats", "VocabSplit", "head_loss", "token_stats"]
