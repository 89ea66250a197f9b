"""The methods of `correlate`: events, keys and sites that are anomalous only across sites.

Sites send aggregates: by time bucket (`buckets`), by key (`key_counts`), or by column (`profiles`).
"""
