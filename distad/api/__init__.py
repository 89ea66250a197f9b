"""The public functions.

Their keywords are the fields of `distad.config`, and their commands' flags.
The libraries are imported lazily, so that the command line can read these signatures at once.
"""
