"""Step -> rows: fixed and ramped batch sizes, buckets, and the edits that a long run needs."""
