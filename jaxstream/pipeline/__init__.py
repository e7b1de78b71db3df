"""The nodes of a definition, with a file for each transformation. They work out what each step holds."""
