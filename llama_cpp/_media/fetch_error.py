"""The one error that stands outside `_errors`, because its base class is slow to import."""

from urllib.error import URLError

from .._errors import MediaError


class MediaFetchError(MediaError, URLError):
    """A media file or URL cannot be read."""

    def __init__(self, message: str) -> None:
        """Describe the failure.

        Args:
            message: What went wrong. It is also the `reason`, as in any `URLError`.
        """
        super().__init__(message)
        self.reason = message

    def __str__(self) -> str:
        return str(self.reason)
