"""Every detector, by its public name."""

import dataclasses
from typing import Any

from distad.detectors.base import Detector
from distad.detectors.cluster.gmm import GMM
from distad.detectors.cluster.kmeans import KMeans
from distad.detectors.collective.graph import Graph
from distad.detectors.collective.knn import SequenceKNN
from distad.detectors.collective.medoids import SequenceMedoids
from distad.detectors.collective.spatial_scan import SpatialScan
from distad.detectors.collective.window import SequenceWindow
from distad.detectors.context.base import ContextDetector
from distad.detectors.context.conditional import Conditional
from distad.detectors.context.neighbourhood import Neighbourhood
from distad.detectors.context.segmented import Contextual as Contextual
from distad.detectors.context.segmented import wrap_in_context
from distad.detectors.cross_site.network_pca import NetworkPCA
from distad.detectors.cross_site.odd_site import OddSite
from distad.detectors.cross_site.simultaneous import Simultaneous
from distad.detectors.cross_site.spread import Spread
from distad.detectors.density.ecod import ECOD
from distad.detectors.density.entropy import Entropy
from distad.detectors.density.histogram import Histogram
from distad.detectors.ensemble.auto import Auto
from distad.detectors.ensemble.iforest import IsolationForest
from distad.detectors.estimator import BaseDetector
from distad.detectors.neighbour.dbscan import DBSCAN
from distad.detectors.neighbour.knn import KNN
from distad.detectors.neighbour.lof import LOF
from distad.detectors.online.half_space_trees import HalfSpaceTrees
from distad.detectors.seeding import draw_seed_parameters
from distad.detectors.series.arima import ARIMA
from distad.detectors.series.deviants import Deviants
from distad.detectors.series.discord import Discord
from distad.detectors.series.ewma import EWMA
from distad.detectors.series.interventions import Interventions
from distad.detectors.series.moving_average import MovingAverage
from distad.detectors.series.odd_series import OddSeries
from distad.detectors.series.prophet import Prophet
from distad.detectors.series.rolling_hampel import RollingHampel
from distad.detectors.series.seasonal_esd import SeasonalESD
from distad.detectors.series.seasonal_knn import SeasonalKNN
from distad.detectors.series.spot import SPOT
from distad.detectors.series.stl import STL
from distad.detectors.series.surprise import Surprise
from distad.detectors.series.window_density import WindowDensity
from distad.detectors.series.window_knn import WindowKNN
from distad.detectors.statistical.chi_square import ChiSquare
from distad.detectors.statistical.dixon import Dixon
from distad.detectors.statistical.esd import ESD
from distad.detectors.statistical.grubbs import Grubbs
from distad.detectors.statistical.hampel import Hampel
from distad.detectors.statistical.iqr import IQR
from distad.detectors.statistical.likelihood import Likelihood
from distad.detectors.statistical.mahalanobis import Mahalanobis
from distad.detectors.statistical.mcd import MCD
from distad.detectors.statistical.zscore import ZScore
from distad.detectors.subspace.autoencoder import Autoencoder
from distad.detectors.subspace.pca import PCA
from distad.errors import require
from distad.io.context import parse_context_names
from distad.serialization.discovery import is_distad_module
from distad.serialization.schemas import register_inferred_schema

DEFAULT_DETECTOR = "auto"
DEFAULT_SERIES_DETECTOR = SeasonalKNN.traits.name
DETECTORS: dict[str, Any] = {}


def register_detector[Class: type[BaseDetector]](detector_class: Class) -> Class:
    """Make a detector known by its `traits.name`, so that it can be named, saved and loaded.

    Parameters
    ----------
    detector_class : type
        A subclass of a detector base class. A class of the same module and name is replaced.

    Returns
    -------
    type
        The same class, so that this can be a decorator.
    """
    require(
        isinstance(detector_class, type) and issubclass(detector_class, BaseDetector),
        f"register_detector takes a detector class, not {detector_class!r}",
    )
    name = detector_class.traits.name
    known = DETECTORS.get(name, detector_class)
    require(
        (known.__module__, known.__name__) == (detector_class.__module__, detector_class.__name__),
        f"the name {name!r} is taken by {known.__module__}.{known.__name__}",
    )
    if not is_distad_module(detector_class.__module__):
        register_inferred_schema(detector_class, name)
    DETECTORS[name] = detector_class
    return detector_class


for _detector_class in (
    *(Auto, IsolationForest, ZScore, Hampel, IQR, Grubbs, ESD, Dixon, Mahalanobis, MCD),
    *(Likelihood, ChiSquare, Histogram, Entropy, ECOD, PCA, Autoencoder, KMeans, GMM),
    *(KNN, LOF, DBSCAN, HalfSpaceTrees, Conditional, Neighbourhood),
    *(SeasonalKNN, WindowKNN),
    *(MovingAverage, EWMA, RollingHampel, WindowDensity, Deviants, STL, SeasonalESD, ARIMA),
    *(Prophet, SPOT, Surprise, Interventions, Discord, OddSeries),
    *(SequenceWindow, SequenceKNN, SequenceMedoids, SpatialScan, Graph),
    *(Simultaneous, NetworkPCA, Spread, OddSite),
):
    register_detector(_detector_class)


def select_detectors(*base_classes: type) -> dict[str, Any]:
    """The registered detectors that derive from one of `base_classes` and need no context."""
    return {
        name: detector_class
        for name, detector_class in DETECTORS.items()
        if issubclass(detector_class, base_classes)
        and not issubclass(detector_class, ContextDetector)
    }


def get_detector_class(detector: str | BaseDetector) -> type[BaseDetector]:
    if isinstance(detector, BaseDetector):
        return type(detector)
    is_known = isinstance(detector, str) and detector in DETECTORS
    require(is_known, f"there is no detector {detector!r}; choose from {', '.join(DETECTORS)}")
    return DETECTORS[detector]


def make_detector(detector: Any = DEFAULT_DETECTOR, **parameters: Any) -> Any:
    """A new detector by name, or an unfitted copy of one, with these parameters set.

    Parameters
    ----------
    detector : str or detector, default="auto"
        A registered name, or an instance to copy.
    **parameters
        The detector's parameters, and `context`. `seed` is another name for `random_state`, and is
        ignored where nothing is random. A `RandomState` is replaced by one integer drawn from it,
        which every site then uses.

    Examples
    --------
    >>> make_detector("knn", n_neighbors=5).n_neighbors
    5
    """
    if not isinstance(detector, BaseDetector):
        detector = get_detector_class(detector)()
    accepted = [field.name for field in dataclasses.fields(detector)]
    seed = parameters.pop("seed", None)
    if seed is not None and "random_state" in accepted:
        parameters["random_state"] = seed
    if "context" not in accepted and isinstance(detector, Detector) and "context" in parameters:
        context = parse_context_names(parameters.pop("context"))
        return wrap_in_context(make_detector(detector, **parameters), context, None)
    detector.require_parameters(list(parameters))
    detector = dataclasses.replace(detector, **parameters)
    return dataclasses.replace(detector, **draw_seed_parameters(detector))


def describe_detectors() -> list[dict[str, Any]]:
    """What each detector declares, with its parameters and their defaults."""
    return [
        dataclasses.asdict(cls.traits)
        | {"strategies": list(cls.traits.strategies), "parameters": cls().get_params()}
        for cls in DETECTORS.values()
    ]
