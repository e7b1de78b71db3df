"""The public calls that make rows or batches of a source, each with its layout.

Where one call chooses among several layouts, their modules begin with its name, as `packed_blocks` does.
"""
