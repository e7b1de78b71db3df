"""Integers only: the keyed hash, the permutation, and mixture, packing and bucket plans.

What this layer computes is a stored format. The same definition gives the same order in every release.
"""

ORDER_VERSION = 1
