"""The one pipeline: open the sites, fit, score, flag, give verdicts, group and explain."""
