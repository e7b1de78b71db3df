"""Unsorted buckets."""

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import pairs


@kind
def unsorted_buckets(folder):
    return js.bucketed(*pairs(folder), batch_size=4, num_buckets=3, seed=1, sort=False).repeat()
