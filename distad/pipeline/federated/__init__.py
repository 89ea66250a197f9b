"""A job as one site of a federation: the fit is shared, and everything after it stays here."""
