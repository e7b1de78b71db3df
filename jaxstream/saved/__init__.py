"""Every literal, schema and migration of what jaxstream stores. A change here is a change of format."""
