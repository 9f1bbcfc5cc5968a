"""The base class of every user-facing error, and the text of any error."""


class UserError(ValueError):
    """An error that the user can correct. Interfaces show its message without a traceback."""


def format_error(error: BaseException) -> str:
    """Return the message of a UserError, or the type and message of an unexpected `error`."""
    if isinstance(error, UserError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {' '.join(str(error).split())[:300] or 'no message'}"
