"""The errors that a user can cause. Each names its cause and, in `hint`, the remedy."""


class GraphKilnError(Exception):
    """The root of every error that a user can cause."""

    exit_status = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class RequestError(GraphKilnError):
    """An option, a manifest or an argument is wrong."""

    exit_status = 2


class ChangedFileError(RequestError):
    """A file is no longer as it was when the build was asked for. It may yet be put back."""


class ModelError(GraphKilnError):
    """A source model or a .kiln file is missing, damaged or invalid."""

    exit_status = 2


class InputError(GraphKilnError):
    """The arrays given to a model do not fit it."""

    exit_status = 2


class BuildError(GraphKilnError):
    """A valid model could not be compiled as asked."""


class VerificationError(GraphKilnError):
    """A built model does not match its source."""


class UnreachableError(GraphKilnError):
    """The broker or the store cannot be reached or written."""

    exit_status = 3
