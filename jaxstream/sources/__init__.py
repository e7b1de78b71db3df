"""Where data comes from: token corpora in every format, lists of files, and record files."""
