"""From a table's features to the points that the default detector measures distances between.

Every step is fitted by reductions, is the same for any split, and is saved with the model.
"""
