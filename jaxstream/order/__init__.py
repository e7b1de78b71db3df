"""Arithmetic on integers: the keyed hash, the permutation, and the plans of mixtures, packing and buckets.

What this layer computes is a stored format. The same definition gives the same order in every release.
"""

ORDER_VERSION = 1
