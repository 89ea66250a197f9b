"""Summaries expressed as sums over the sites, which masks can hide. Nothing here encrypts.

A summary type declares `async def aggregate(self, aggregator)`, which every site runs on its own
value and which returns the merged value. It awaits `Term`s, and learns only their totals.
"""
