"""Detectors that judge a row against the rows that share its context.

`segmented` wraps any point detector. `segments` decides which rows go together. `separate` fits
one model a segment, in shared rounds; `stacks` do the same for the moment and histogram
detectors, as arrays over all segments at once. `conditional` and `neighbourhood` need no segments.
`segment_redaction` decides what a model file withholds.
"""
