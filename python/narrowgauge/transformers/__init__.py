"""Models of transformers that run on the library's layers."""

from narrowgauge.transformers._loading import from_pretrained

__all__ = ["from_pretrained"]
