"""lastbit tells whether a GPU attention kernel is right, and if not, what is wrong."""

from importlib import metadata as _metadata

try:
    __version__ = _metadata.version("lastbit")
except _metadata.PackageNotFoundError:  # Imported from a checkout.
    __version__ = "0+unknown"

__all__ = ["__version__"]
