"""Each detector's scores with its `PARAMETERS`, by code that shares nothing with distad."""

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.covariance import EmpiricalCovariance, MinCovDet, shrunk_covariance
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors

PARAMETERS = {
    "half-space-trees": {"n_estimators": 500},
    "pca": {"n_components": 2},
    "entropy": {"n_outliers": 0},
    "kmeans": {"n_clusters": 3},
    "gmm": {"n_components": 3},
    "likelihood": {"min_gain": 1e3},
    "iforest": {"n_estimators": 500},
    "autoencoder": {"max_iter": 1, "n_components": 1},
    **{name: {"alpha": 1e-9} for name in ("grubbs", "esd", "dixon")},
}
# These differ from their references by design: in a table, a grid, a start or a random draw.
MIN_CORRELATION = {
    "half-space-trees": 0.9,
    "auto": 0.9,
    "autoencoder": 0.9999,
    "ecod": 0.999,
    "entropy": 0.99,
    "iforest": 0.9,
    "mcd": 0.8,
}
# These are compared on three well-separated clusters, where the optimum does not depend on the
# initialization. They fit rows that are rounded to a grid, hence the absolute tolerance.
CLUSTERED_TOLERANCE = {"gmm": 0.05, "kmeans": 0.002}


def zscore(rows):
    return np.abs(stats.zscore(rows)).max(axis=1)


def mahalanobis(rows):
    return EmpiricalCovariance().fit(rows).mahalanobis(rows)


def histogram(rows):
    """For rows with no value far from the bulk."""
    scores = np.zeros(len(rows))
    for column in rows.T:
        counts, edges = np.histogram(column, 10)
        terms = -np.log(np.maximum(np.pad(counts, 1) - 0.75, 0.125) / len(rows))
        for row, value in enumerate(column):
            index = np.digitize(value, edges[1:-1])
            before, after = np.diff(terms[index : index + 3])
            slope = min(before, after, key=abs) if before * after > 0 else 0
            along = (value - edges[index]) / (edges[1] - edges[0])
            scores[row] += terms[index + 1] + slope * (along - 0.5)
    return scores


def pca(rows):
    along = PCA(svd_solver="full").fit_transform(stats.zscore(rows))
    parts = np.hsplit(along**2 / along.var(axis=0), [2])
    return np.max([p.sum(axis=1) / stats.chi2.isf(0.0005, max(1, p.shape[1])) for p in parts], 0)


def knn(rows):
    return NearestNeighbors(n_neighbors=10).fit(stats.zscore(rows)).kneighbors()[0][:, -1]


def lof(rows):
    return -LocalOutlierFactor(n_neighbors=20).fit(stats.zscore(rows)).negative_outlier_factor_


def dbscan(rows):
    distances = cdist(stats.zscore(rows), stats.zscore(rows))
    return np.maximum(distances, np.sort(distances, axis=1)[:, 4]).min(axis=1)


def hampel(rows):
    spread = 1.4826 * stats.median_abs_deviation(rows)
    return np.max(np.abs(rows - np.median(rows, axis=0)) / spread, axis=1)


def iqr(rows):
    low, high = np.percentile(rows, [25, 75], axis=0)
    return np.max(np.maximum(low - rows, rows - high) / (high - low), axis=1)


def grubbs(rows):
    """Where the test finds no outlier."""
    return np.abs(stats.zscore(rows, ddof=1)).max(axis=1)


esd = dixon = grubbs


def mcd(rows):
    return MinCovDet(random_state=0).fit(rows).mahalanobis(rows)


def likelihood(rows):
    """Where no row moves."""
    gaussian = stats.multivariate_normal(rows.mean(axis=0), np.cov(rows.T, ddof=0))
    return np.log(0.01 / 0.99) - np.log(np.ptp(rows, axis=0)).sum() - gaussian.logpdf(rows)


def chi_square(rows):
    return np.sum((rows - rows.mean(axis=0)) ** 2 / rows.mean(axis=0), axis=1)


entropy = histogram


def ecod(rows):
    tails = np.minimum(stats.rankdata(rows, "max", axis=0), stats.rankdata(-rows, "max", axis=0))
    return -np.log(tails / len(rows)).sum(axis=1)


def kmeans(rows):
    """The distance to the nearest cluster that has at least half the mean cluster size."""
    model = KMeans(3, n_init=10, random_state=0).fit(stats.zscore(rows))
    is_large = np.bincount(model.labels_) >= len(rows) / 3 / 2
    return cdist(stats.zscore(rows), model.cluster_centers_[is_large]).min(axis=1)


def gmm(rows):
    """Fitted on z-scores, with the density converted back to the units of `rows`."""
    model = GaussianMixture(3, n_init=3, random_state=0).fit(stats.zscore(rows))
    return np.log(rows.std(axis=0)).sum() - model.score_samples(stats.zscore(rows))


def iforest(rows):
    return -IsolationForest(n_estimators=500, random_state=0).fit(rows).score_samples(rows)


def autoencoder(rows):
    """Before training: one principal component, through the network's clipping and curves."""
    standard = stats.zscore(rows)
    (axis,) = PCA(1, svd_solver="full").fit(standard).components_
    code = 4 * np.tanh(np.tanh(standard.clip(-3, 3) @ axis / 4))
    return np.sum((standard - code[:, None] * axis) ** 2, axis=1)


def auto(rows):
    """For symmetric columns, with true neighbours in place of prototypes, and no fences."""

    def standardise(measure):
        median, upper = np.percentile(measure, [50, 90])
        return (measure - median) / (upper - median)

    points = stats.zscore(np.arcsinh((rows - np.median(rows, 0)) / (4 * stats.iqr(rows, 0))))
    scaled = points / np.ptp(points, axis=0)
    near = 2 * standardise(np.sort(cdist(scaled, scaled), axis=1)[:, len(rows) // 10])
    far = 2.5 * standardise(np.log(weighted_mahalanobis(points)) / 2)
    return np.maximum(near, np.minimum(far, np.percentile(near, 98)))


def weighted_mahalanobis(points):
    """The squared distances of standardised points, after four steps of smooth reweighting."""
    squares, width = np.sum(points**2, axis=1), points.shape[1]
    for _ in range(4):
        weights = 1 / (1 + (squares / np.quantile(squares, 0.6)) ** 4)
        covariance = np.atleast_2d(np.cov(points.T, aweights=weights, bias=True))
        covariance = shrunk_covariance(covariance, 0.02 + 3 * width / weights.sum())
        gaps = points - np.average(points, 0, weights)
        squares = np.sum(gaps @ np.linalg.inv(covariance) * gaps, axis=1)
    return squares


def half_space_trees(rows):
    """As in the paper, with a random column at each node, and draws of its own."""
    rng, z = np.random.default_rng(1), (rows - rows.mean(0)) / rows.std(0)
    scores, trees = np.log1p(np.sum(np.maximum(abs(z) - 3, 0) ** 2, axis=1)), 150

    def grow(inside, centre, reach, left):
        if not left or len(inside) < min(20, len(z) / 10):
            scores[inside] -= np.log((len(inside) + 0.5) / (len(z) + 0.5) / 2**left) / trees
            return
        column = rng.integers(z.shape[1])
        step = reach / 2 * (np.arange(z.shape[1]) == column)
        is_low = z[inside, column] < centre[column]
        grow(inside[is_low], centre - step, reach - step, left - 1)
        grow(inside[~is_low], centre + step, reach - step, left - 1)

    for centre in rng.uniform(-3, 3, (trees, z.shape[1])):
        grow(np.arange(len(z)), centre, 2 * (3 + abs(centre)), 8)
    return scores
