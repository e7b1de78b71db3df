"""Definitions, which turn steps into pieces."""
