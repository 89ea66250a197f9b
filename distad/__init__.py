"""Anomaly detection for data that lives in many places.

The numerical libraries are imported on first use, so that `distad --help` is instant.
"""

from distad.errors import InputError as InputError
from distad.errors import SiteError as SiteError
from distad.version import VERSION
lazy from distad.api.check import check as check
lazy from distad.api.compare import compare as compare
lazy from distad.api.correlate import correlate as correlate
lazy from distad.api.detection import detect as detect
lazy from distad.api.keygen import keygen as keygen
lazy from distad.api.models import fit as fit
lazy from distad.api.models import load as load
lazy from distad.api.models import merge as merge
lazy from distad.api.models import score as score
lazy from distad.api.watch import watch as watch
lazy from distad.backends.clusters import open_cluster as open_cluster
lazy from distad.detectors.cluster.gmm import GMM as GMM
lazy from distad.detectors.cluster.kmeans import KMeans as KMeans
lazy from distad.detectors.collective.graph import Graph as Graph
lazy from distad.detectors.collective.knn import SequenceKNN as SequenceKNN
lazy from distad.detectors.collective.medoids import SequenceMedoids as SequenceMedoids
lazy from distad.detectors.collective.spatial_scan import SpatialScan as SpatialScan
lazy from distad.detectors.collective.window import SequenceWindow as SequenceWindow
lazy from distad.detectors.context.conditional import Conditional as Conditional
lazy from distad.detectors.context.neighbourhood import Neighbourhood as Neighbourhood
lazy from distad.detectors.context.segmented import Contextual as Contextual
lazy from distad.detectors.density.ecod import ECOD as ECOD
lazy from distad.detectors.density.entropy import Entropy as Entropy
lazy from distad.detectors.density.histogram import Histogram as Histogram
lazy from distad.detectors.ensemble.auto import Auto as Auto
lazy from distad.detectors.ensemble.iforest import IsolationForest as IsolationForest
lazy from distad.detectors.neighbour.dbscan import DBSCAN as DBSCAN
lazy from distad.detectors.neighbour.knn import KNN as KNN
lazy from distad.detectors.neighbour.lof import LOF as LOF
lazy from distad.detectors.online.half_space_trees import HalfSpaceTrees as HalfSpaceTrees
lazy from distad.detectors.registry import make_detector as make_detector
lazy from distad.detectors.registry import register_detector as register_detector
lazy from distad.detectors.series.arima import ARIMA as ARIMA
lazy from distad.detectors.series.deviants import Deviants as Deviants
lazy from distad.detectors.series.discord import Discord as Discord
lazy from distad.detectors.series.ewma import EWMA as EWMA
lazy from distad.detectors.series.interventions import Interventions as Interventions
lazy from distad.detectors.series.moving_average import MovingAverage as MovingAverage
lazy from distad.detectors.series.odd_series import OddSeries as OddSeries
lazy from distad.detectors.series.prophet import Prophet as Prophet
lazy from distad.detectors.series.rolling_hampel import RollingHampel as RollingHampel
lazy from distad.detectors.series.seasonal_esd import SeasonalESD as SeasonalESD
lazy from distad.detectors.series.seasonal_knn import SeasonalKNN as SeasonalKNN
lazy from distad.detectors.series.spot import SPOT as SPOT
lazy from distad.detectors.series.stl import STL as STL
lazy from distad.detectors.series.surprise import Surprise as Surprise
lazy from distad.detectors.series.window_density import WindowDensity as WindowDensity
lazy from distad.detectors.series.window_knn import WindowKNN as WindowKNN
lazy from distad.detectors.statistical.chi_square import ChiSquare as ChiSquare
lazy from distad.detectors.statistical.dixon import Dixon as Dixon
lazy from distad.detectors.statistical.esd import ESD as ESD
lazy from distad.detectors.statistical.grubbs import Grubbs as Grubbs
lazy from distad.detectors.statistical.hampel import Hampel as Hampel
lazy from distad.detectors.statistical.iqr import IQR as IQR
lazy from distad.detectors.statistical.likelihood import Likelihood as Likelihood
lazy from distad.detectors.statistical.mahalanobis import Mahalanobis as Mahalanobis
lazy from distad.detectors.statistical.mcd import MCD as MCD
lazy from distad.detectors.statistical.zscore import ZScore as ZScore
lazy from distad.detectors.subspace.autoencoder import Autoencoder as Autoencoder
lazy from distad.detectors.subspace.pca import PCA as PCA
lazy from distad.pipeline.result import Result as Result
lazy from distad.streaming.stream import Stream as Stream

__version__ = VERSION
