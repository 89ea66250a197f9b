"""One file a detector, one directory a family, and one registry."""
