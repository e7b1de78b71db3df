"""Single requests to each kind of store. A module's `Backend` has the methods of `base.Backend`."""
