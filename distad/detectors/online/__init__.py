"""Online detectors, and incremental updates of point and series models."""
