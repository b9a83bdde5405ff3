"""Which run comes next: the run queue, and the planners that sample, prune and confirm trials."""
