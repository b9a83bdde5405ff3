"""Submit jobs to a Ray cluster from a machine outside it, and fetch their results."""
