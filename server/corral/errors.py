"""What can go wrong, raised once and worded by whoever faces the user."""


class CorralError(Exception):
    """A failure whose message names the cause and, where there is one, the way out."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code


class InvalidRequest(CorralError):
    """The client asked for something malformed, or something that the model cannot do."""


class Unauthorized(CorralError):
    """The API key is missing or wrong."""


class Forbidden(CorralError):
    """The request comes from somewhere that may not use the server."""


class NotFound(CorralError):
    """The request names something that is not served."""


class TooLarge(CorralError):
    """The request body is over the limit."""


class Busy(CorralError):
    """The caller already has as many requests open as it may."""


class Unavailable(CorralError):
    """The request is sound and may succeed if it is sent again."""


class ConfigError(CorralError):
    """The operator's settings are wrong."""


class ModelError(CorralError):
    """A model cannot be found, imported or loaded."""
