"""A table of faults whose culprit is known, and the means to ask a launcher whom it blames."""
