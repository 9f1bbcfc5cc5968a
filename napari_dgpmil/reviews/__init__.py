"""The user's labels and masks, and their versioned store."""

from .editor import ReviewEditor, apply_review
from .review import Review, ReviewError
from .store import REVIEW_SUFFIX, ReviewStore

__all__ = ["REVIEW_SUFFIX", "Review", "ReviewEditor", "ReviewError", "ReviewStore", "apply_review"]
