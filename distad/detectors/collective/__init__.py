"""Detectors of anomalous sequences, regions and subgraphs."""
