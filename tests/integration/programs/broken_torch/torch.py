"""Shadows torch, to simulate a broken installation."""

raise ImportError("libtorch.so is missing")
