"""Loading and validating a user-defined method (a plug-in)."""
