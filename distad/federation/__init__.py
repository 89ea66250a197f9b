"""The protocol between organisations that share only a file store, and see only totals.

`member` is the entry point. docs/federation.md has the threat model.
"""
