"""Errors that users are meant to read. Each message names the cause and the cure."""


class TokenmillError(Exception):
    """The base of all of Tokenmill's own errors."""


class LoadError(TokenmillError):
    """A model or a server cannot start as it was asked to."""


class UnsupportedModelError(LoadError):
    """The engine lacks a model's architecture or one of its options. transformers may have it."""


class InvalidRequestError(TokenmillError, ValueError):
    """A request cannot be served. `field` is the parameter at fault, if one is."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class UnknownModelError(InvalidRequestError):
    """A request names a model that is not served."""


class OverloadedError(TokenmillError):
    """The server has no capacity for a request now. The same request may pass later."""


class GenerationError(TokenmillError):
    """A valid request failed while it ran."""


class EngineStoppedError(GenerationError):
    """The engine was closed, or has died."""


class ModelUnavailableError(EngineStoppedError):
    """A model that is served cannot be loaded now."""


class MemoryBusyError(ModelUnavailableError):
    """Other models' requests hold the memory that a model needs."""


class UpstreamError(GenerationError):
    """The server that we front is down, or broke off."""


class UpstreamTimeoutError(UpstreamError):
    """The server that we front did not answer in time."""


class UpstreamRefusalError(InvalidRequestError, UpstreamError):
    """The server that we front found fault with a request that we had passed."""
