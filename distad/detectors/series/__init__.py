"""Detectors of time series. Each scores one `Series`."""
