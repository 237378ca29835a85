"""The errors that treadle's packages tell apart."""


class UserError(ValueError):
    """A fault in the user's config, data or reward. The message says where, what, and what to do."""


class SamplerLost(Exception):
    """A sampler has died, or does not answer. Open a new one, load the weights, and ask again."""
