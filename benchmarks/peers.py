"""For each point detector that has them, other libraries' ways to fit and then score every row."""

import dbscan
import faiss
import numpy as np
from coniferest.isoforest import IsolationForest as Coniferest
from pykdtree.kdtree import KDTree
from pyod.models.ecod import ECOD
from pyod.models.hbos import HBOS
from pyod.models.mad import MAD
from pyod.models.pca import PCA
from sklearn.cluster import KMeans
from sklearn.covariance import EmpiricalCovariance, MinCovDet
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import RobustScaler, StandardScaler, scale

NEIGHBOURS = 10
# Trees take minutes where rows have many columns, and lose there in any case.
MAX_TREE_COLUMNS = 40


def with_coniferest(rows):
    return Coniferest(n_trees=100, n_subsamples=256, n_jobs=-1).fit(rows).score_samples(rows)


def with_kmeans(rows):
    return KMeans(8, n_init=1, random_state=0).fit_transform(rows).min(axis=1)


def with_mixture(rows, n_components=8):
    return -GaussianMixture(n_components, random_state=0).fit(rows).score_samples(rows)


def with_forest(rows):
    return IsolationForest(n_jobs=-1, random_state=0).fit(rows).score_samples(rows)


def with_faiss(rows):
    """Works in float32, so its distances are approximate."""
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows.astype(np.float32))
    return index.search(rows.astype(np.float32), NEIGHBOURS + 1)


def with_tree(rows):
    return KDTree(rows).query(rows, NEIGHBOURS + 1)


def with_network(rows):
    rows = scale(rows)
    network = MLPRegressor(hidden_layer_sizes=(16, 2, 16), activation="tanh", random_state=0)
    return np.sum((network.fit(rows, rows).predict(rows) - rows) ** 2, axis=1)


def with_scaler(scaler):
    return lambda rows: np.abs(scaler().fit_transform(rows)).max(axis=1)


def with_neighbours(rows):
    return (with_tree if rows.shape[1] <= MAX_TREE_COLUMNS else with_faiss)(scale(rows))


# PyOD's `fit` also scores the rows, as does MinCovDet's.
PEERS = {
    "auto": ("scikit-learn's forest", with_forest),
    "iforest": ("coniferest", with_coniferest),
    "zscore": ("scikit-learn", with_scaler(StandardScaler)),
    "hampel": ("PyOD MAD", lambda rows: [MAD().fit(line[:, None]) for line in rows.T]),
    "iqr": ("scikit-learn", with_scaler(RobustScaler)),
    "mahalanobis": ("scikit-learn", lambda rows: EmpiricalCovariance().fit(rows).mahalanobis(rows)),
    "mcd": ("scikit-learn", lambda rows: MinCovDet(random_state=0).fit(rows)),
    "histogram": ("PyOD HBOS", lambda rows: HBOS(n_bins=10).fit(rows)),
    "ecod": ("PyOD ECOD", lambda rows: ECOD().fit(rows)),
    "pca": ("PyOD PCA", lambda rows: PCA().fit(rows)),
    "autoencoder": ("scikit-learn", with_network),
    "kmeans": ("scikit-learn", with_kmeans),
    "gmm": ("scikit-learn", lambda rows: with_mixture(rows, 4)),
    "knn": ("pykdtree or faiss", with_neighbours),
    "lof": ("scikit-learn", lambda rows: LocalOutlierFactor(n_jobs=-1).fit(scale(rows))),
    "dbscan": ("dbscan", lambda rows: dbscan.DBSCAN(scale(rows), eps=1.0, min_samples=5)),
}
