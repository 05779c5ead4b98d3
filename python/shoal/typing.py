"""Types for annotations."""

from shoal._convert import ArrayLike, DTypeLike

__all__ = ["ArrayLike", "DTypeLike"]
