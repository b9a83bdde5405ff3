"""Datasets of image files: listing, label matching, decoding, caching and splitting."""
