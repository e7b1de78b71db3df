"""Where records come from: arrays, users' own objects, lists of files, and record files in every format."""
