"""Selection of the `Stack` that fits a detector to all segments at once."""

from distad.arrays import Ints
from distad.detectors.base import Detector
from distad.detectors.context.histogram_stack import HistogramStack
from distad.detectors.context.moment_stacks import EllipsoidStack, ZScoreStack
from distad.detectors.context.residual_stack import ResidualStack
from distad.detectors.context.segments import Grouped, Segmenter
from distad.detectors.context.stack import SegmentMoments
from distad.detectors.context.stack import Stack as Stack
from distad.detectors.density.histogram import Histogram
from distad.detectors.ensemble.auto import Auto
from distad.detectors.model import MAX_CORRELATED_COLUMNS
from distad.detectors.statistical.mahalanobis import Mahalanobis
from distad.detectors.statistical.zscore import ZScore
from distad.detectors.subspace.pca import PCA
from distad.sites import Sites

# Up to this many segments each get a whole `auto` model, whose cost grows with their number.
MAX_SEPARATE_AUTO_SEGMENTS = 32


async def fit_stack(
    pooled: Detector, rows: Sites, grouped: Sites, segmenter: Segmenter, keys: Ints
) -> tuple[Stack | None, SegmentMoments | None]:
    """Fit the segments with the parameters of `pooled`; None if no `Stack` supports it."""
    if type(pooled) is Auto and len(keys) > MAX_SEPARATE_AUTO_SEGMENTS:
        if len(pooled.categorical_) < len(pooled.centre_):
            return await ResidualStack.fit(pooled, rows, grouped, segmenter, keys), None
        return None, None
    # With more columns, the computation per segment outweighs the overhead of separate models.
    is_narrow = len(pooled.centre_) <= MAX_CORRELATED_COLUMNS
    is_supported = type(pooled) in (ZScore, Mahalanobis, PCA, Histogram)
    is_plain = pooled.is_exact and not (pooled.categorical_ or pooled._filled_for_fit)
    if not (len(keys) and is_supported and is_narrow and is_plain):
        return None, None
    if pooled.n_incomplete_ or pooled.n_infinite_:
        grouped = grouped.map(Grouped.drop_incomplete)
    moments = await grouped.reduce(SegmentMoments.from_segments, keys, type(pooled) is not ZScore)
    if isinstance(pooled, Histogram):
        return await HistogramStack.fit(pooled, grouped, keys, moments), moments
    if isinstance(pooled, ZScore):
        return ZScoreStack.from_moments(pooled, keys, moments), moments
    assert isinstance(pooled, Mahalanobis | PCA)
    return EllipsoidStack.from_moments(pooled, keys, moments), moments
