"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """Something that the user can put right. The command line prints it and exits with 2."""
