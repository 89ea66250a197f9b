"""The conformance checks that every detector must pass, for distad's own and for yours."""

from distad.testing.checks import check_detector

__all__ = ["check_detector"]
