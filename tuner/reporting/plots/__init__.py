"""Matplotlib figures of studies and of trained models."""
