"""The job for series detectors: sort, score, flag and list."""

from dataclasses import dataclass, replace
from typing import Any, Self

from distad.backends.tasks import get_given_value
from distad.detectors.base import Detector
from distad.detectors.registry import DEFAULT_SERIES_DETECTOR, make_detector
from distad.detectors.series.adaptive_bands import HISTORY_LENGTH
from distad.detectors.series.base import SeriesDetector, adjust_alpha_for_columns
from distad.detectors.series.discord import Discord
from distad.detectors.series.joint import JointSeriesDetector
from distad.detectors.series.odd_series import OddSeries
from distad.detectors.traits import LOCAL
from distad.errors import require
from distad.pipeline.job import Job, JobConfig, Outcome
from distad.pipeline.series.blocks import Blocks
from distad.pipeline.series.flagging import flag_by_series, flag_jointly
from distad.pipeline.series.peers import compare_series
from distad.pipeline.series.scoring import (
    TimeSettings,
    count_series,
    raise_length_error,
    score_block,
)
from distad.pipeline.series.segments import create_segment_blocks
from distad.pipeline.series.tables import SeriesTables
from distad.pipeline.series.timeline import Timeline, require_timestamps
from distad.sites import Sites
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.driver import pack_values

_MAX_LISTED_PERIODS = 5
# The default detector leaves no residuals for `--joint`.
_DEFAULT_WITH_JOINT = "stl"


def _create_joint_model(detector: Any, config: JobConfig, parameters: dict[str, Any]) -> Detector:
    model = make_detector(detector, **{"seed": config.seed, **parameters})
    require(
        isinstance(model, Detector),
        f"{model.traits.name} is not a point detector, which --joint needs",
    )
    model.check_parameters()
    return model


@dataclass(frozen=True)
class SeriesJob(Job):
    """`joint` is a point detector that scores the residuals.

    `is_adaptive` replaces a Gaussian band, for which the user has not given an `alpha`.
    """

    detector: SeriesDetector
    joint: Detector | None
    is_adaptive: bool

    @classmethod
    def from_options(
        cls, detector: Any, roles: ColumnRoles, config: JobConfig, parameters: dict[str, Any]
    ) -> Self:
        joint = None
        if config.joint is not None:
            alpha = {"alpha": parameters.pop("alpha")} if "alpha" in parameters else {}
            joint = _create_joint_model(config.joint, config, alpha)
        require(
            detector is not None or set(parameters) <= {"alpha"},
            f"name the --detector that has the parameter {next(iter(parameters), '')!r}",
        )
        default = DEFAULT_SERIES_DETECTOR if joint is None else _DEFAULT_WITH_JOINT
        model = make_detector(detector or default, **parameters)
        model.check_parameters()
        name = model.traits.name
        require(
            roles.time is not None and roles.context is None,
            f"{name} scores time series; it needs `detect` with --time"
            + ", and takes no --context" * (roles.context is not None),
        )
        require(
            joint is None or not isinstance(model, Discord | OddSeries | JointSeriesDetector),
            f"{name} leaves no residuals for --joint",
        )
        require(config.strategy != LOCAL, "series are scored at their own sites; drop --strategy")
        require(
            joint or (config.strategy in (None, model.traits.strategy) and config.sample is None),
            "a series stays at its site, so --strategy and --sample apply only with --joint",
        )
        if isinstance(model, JointSeriesDetector) and not config.rules.cool_down:
            config = replace(config, rules=replace(config.rules, cool_down=model.max_gap))
        has_alpha = "alpha" in parameters or model.alpha != SeriesDetector.alpha
        is_adaptive = model.has_gaussian_band and not has_alpha and joint is None
        return cls(model, roles, config, joint, is_adaptive)

    @property
    def strategies(self) -> tuple[str, ...]:
        return tuple(s for s in (self.joint or self.detector).traits.strategies if s != LOCAL)

    async def load(self, dataset: Dataset) -> Sites:
        return (await Timeline.from_dataset(dataset, self.config.rules)).data.points

    async def find_anomalies(self, dataset: Dataset, with_plots: bool) -> Outcome:
        config, rows = self.config, dataset.rows
        strategy = self.choose_strategy(len(rows.names))
        timeline = await Timeline.from_dataset(dataset, config.rules)
        settings = TimeSettings(timeline.data.clock.is_clock, config.period, self.is_adaptive)
        require_timestamps(settings.is_clock, config.rules, config.period)
        model = per_column = replace(self.detector)
        blocks = await _create_blocks(timeline, model, settings)
        if not isinstance(model, JointSeriesDetector):
            per_column = adjust_alpha_for_columns(model, len(dataset.features))
        before, after = model.overlap or (0, 0)
        padded = blocks.add_margins(before + HISTORY_LENGTH * self.is_adaptive, after)
        first_ranks = [block.ids.start for block in padded.partitions]
        block_scores = padded.address(score_block, first_ranks, per_column, settings).map(
            get_given_value
        )
        local = None
        if isinstance(per_column, OddSeries):
            block_scores, local = await compare_series(
                blocks.points, block_scores, per_column, settings
            )
        counts, periods = vars(await blocks.points.zip(block_scores).reduce(count_series)).values()
        require(
            counts["unscored_rows"] + counts["infinite_rows"] < rows.n_rows,
            f"no series is long enough for {model.traits.name}, or has enough different times",
        )
        require(
            periods or config.period in (None, 1) or not model.removes_season,
            "no series has two cycles of --period, each of at least two steps",
        )
        if self.joint:
            flags = await flag_jointly(block_scores, self.joint.clone_unfitted(), strategy, config)
        else:
            flags = await flag_by_series(block_scores, per_column.limit, config, local)
        pairs = blocks.points.zip(block_scores).view(pack_values)
        tables = SeriesTables(timeline, pairs, flags, per_column, config)
        anomalies, incidents, local_only, plots, located = await tables.build_tables(with_plots)

        async def score_all() -> Sites:
            return blocks.restore_row_order(flags.scored, rows)

        counts["series"] -= blocks.n_continued
        most_common = sorted(periods.items(), key=lambda item: (-item[1], item[0]))
        summary = counts | timeline.summarize_incidents(incidents)
        summary |= {"joint": self.joint and self.joint.traits.name}
        summary["periods"] = {str(period): n for period, n in most_common[:_MAX_LISTED_PERIODS]}
        if self.joint and not self.joint.is_exact:
            summary["exact"] = False
        return Outcome(
            detector=model,
            strategy=strategy,
            limits=dict.fromkeys(rows.names, flags.limit),
            flagged=flags.flagged,
            view=flags.view,
            score_all=score_all,
            anomalies=anomalies,
            local_only=local_only,
            summary=summary,
            incidents=incidents,
            incident_ranks=located.list_raised_ranks(),
            plot_data=plots,
        )


async def _create_blocks(
    timeline: Timeline, model: SeriesDetector, settings: TimeSettings
) -> Blocks:
    if isinstance(model, JointSeriesDetector):
        return await create_segment_blocks(timeline.data, settings.choose_segment_length(model))
    blocks = await Blocks.from_sorted(timeline.data, whole_series=model.overlap is None)
    if model.overlap is None and blocks.max_length > model.max_points:
        raise_length_error(model)
    return blocks
