"""Files and frames into typed columns."""
