"""Which release this is."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("fxnan")
    except metadata.PackageNotFoundError:  # a checkout that is on the path, and not installed
        return "unknown"
