"""Pieces, codecs, the aggregate and the outer step: arithmetic that is the same everywhere."""
