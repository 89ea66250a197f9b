"""The jobs for sequences, and for the patterns of regions and graphs."""
