"""The one error that is reported without a traceback."""


class UserError(ValueError):
    """A fault in the user's config, data or reward. The message says where, what, and what to do."""
