"""The errors that xaccel raises. Each message names the cause and the remedy."""


class XaccelError(Exception):
    """The base class of every xaccel error."""


class BackendUnavailableError(XaccelError):
    """The backend that was asked for is not installed, has no device, or fails to load."""


class ConfigError(XaccelError, ValueError):
    """An argument or a setting is wrong."""


class DataError(XaccelError):
    """A dataset, a batch or a data file is wrong."""


class CheckpointError(XaccelError):
    """A checkpoint cannot be written, cannot be read, or belongs to another run."""


class DivergedError(XaccelError):
    """The loss or its gradients are no longer finite."""
