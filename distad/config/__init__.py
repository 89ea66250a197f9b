"""Users' options as typed dataclasses.

Each field is a keyword of the public functions and a flag of their commands. Nothing here imports
a numerical library, so that `distad --help` is instant.
"""
