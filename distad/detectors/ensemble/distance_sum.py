"""The state of an `auto` model from a format 1 file, which keeps the scores that it had."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Floats
from distad.detectors.ellipsoid import Ellipsoid
from distad.detectors.ensemble.blend import mix_contributions, take_log_root
from distad.detectors.ensemble.prototypes import Prototypes
from distad.detectors.ensemble.weighted_ellipsoid import fill_points
from distad.serialization.schemas import with_schema
from distad.serialization.validation import require_shape


@with_schema("DistanceSum", "ellipsoid prototypes medians spreads")
@dataclass(frozen=True)
class DistanceSum:
    """The Mahalanobis distance plus the log distance to the prototypes, each in standard units."""

    ellipsoid: Ellipsoid
    prototypes: Prototypes
    medians: Floats
    spreads: Floats

    def score(self, values: Floats) -> Floats:
        return self._standardise_distances(fill_points(values, self.ellipsoid)).sum(axis=0)

    def compute_contributions(self, values: Floats) -> Floats:
        points = fill_points(values, self.ellipsoid)
        gaps = self.prototypes.gaps(points)
        members = [self.ellipsoid.compute_contributions(points), gaps * np.abs(gaps)]
        return mix_contributions(
            members, np.log(np.maximum(self._standardise_distances(points), 1e-3))
        )

    def _standardise_distances(self, points: Floats) -> Floats:
        far = np.exp(take_log_root(self.ellipsoid.compute_distances(points)))
        near = np.log(self.prototypes.measure(points)) / 2
        return (np.array([far, near]) - self.medians[:, None]) / self.spreads[:, None]

    def validate_state(self, n_features: int) -> None:
        self.ellipsoid.validate_state(n_features)
        self.prototypes.validate_state(n_features)
        require_shape((2,), self.medians, self.spreads)
