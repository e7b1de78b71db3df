"""The ways to fill rows with pieces, one in each module, on the base classes in `base` and `derived`.

Where one public call chooses among several layouts, their modules begin with its name, as `packed_pairs` does.
"""
