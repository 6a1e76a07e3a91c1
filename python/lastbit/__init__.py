"""lastbit tells whether a GPU attention kernel is right, and if not, what is wrong."""

from importlib import metadata as _metadata

from lastbit._batch import Finding, build_metadata, check_metadata
from lastbit._verify import Result, verify

try:
    __version__ = _metadata.version("lastbit")
except _metadata.PackageNotFoundError:  # Imported from a checkout.
    __version__ = "0+unknown"

__all__ = ["Finding", "Result", "__version__", "build_metadata", "check_metadata", "verify"]
