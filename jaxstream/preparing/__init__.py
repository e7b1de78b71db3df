"""`prepare`: the tasks that turn text into a corpus."""
