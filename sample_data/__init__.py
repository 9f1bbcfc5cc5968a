"""Sample scans: a synthetic head that works offline, and two real series fetched on request."""

from .downloads import DOWNLOADS, download
from .synthetic import create_phantom

__all__ = ["DOWNLOADS", "create_phantom", "download"]
