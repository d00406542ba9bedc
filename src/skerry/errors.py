"""The one exception that users catch."""


class SkerryError(Exception):
    """A fault that the user can put right. The message names the cause and, where there is one, the remedy."""
