"""The errors that corral raises. Each API dialect, and the command line, formats them."""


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
    """The request, or what it expands to, is over a limit."""


class TooSlow(CorralError):
    """The request's body did not arrive in time."""


class UnsupportedEncoding(CorralError):
    """The request's body is compressed in a way that the server does not decode."""


class Busy(CorralError):
    """The caller already has as much of the server as it may."""


class Unavailable(CorralError):
    """The request is sound and may succeed if it is sent again."""


class ConfigError(CorralError):
    """The operator's settings are wrong."""


class ModelError(CorralError):
    """A model cannot be found, imported or loaded."""
