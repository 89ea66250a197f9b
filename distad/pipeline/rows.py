"""The job for point detectors, with or without a context, and with incidents if there is a time."""

from dataclasses import dataclass, replace
from typing import Any, Self

from distad.config.incidents import IncidentRules
from distad.detectors.base import Detector
from distad.detectors.context.fitted_sites import record_fitted_sites
from distad.detectors.context.segmented import wrap_in_context
from distad.detectors.model import count_gaps
from distad.detectors.registry import make_detector
from distad.detectors.traits import LOCAL
from distad.errors import require
from distad.io.context import parse_context_names
from distad.pipeline.diagnosis import Diagnosis, find_column_differences, summarise_unflagged
from distad.pipeline.diagnosis_text import format_site_advice
from distad.pipeline.highlights import build_highlights
from distad.pipeline.job import Job, JobConfig, Outcome
from distad.pipeline.listing import AnomalyTableBuilder
from distad.pipeline.local import run_local_models
from distad.pipeline.plot_data import UNFLAGGED_ROWS, gather_plot_data
from distad.pipeline.series.timeline import Timeline
from distad.pipeline.strategies import Findings, collect_findings, run_strategy
from distad.pipeline.usual_values import UsualValues
from distad.sites import Sites, gather, run
from distad.sites.dataset import ColumnRoles, Dataset
from distad.sites.labels import select_normal_rows
lazy from distad.pipeline.federated.fitting import fit_and_flag, fit_shared_model


@dataclass(frozen=True)
class RowJob(Job):
    """With `selection.time` the flags are also grouped into incidents, by site and key."""

    detector: Detector

    @classmethod
    def from_options(
        cls, detector: Any, roles: ColumnRoles, config: JobConfig, parameters: dict[str, Any]
    ) -> Self:
        if config.is_fitted:
            model = detector
            options = ("columns", "ignore", "categorical", "context")
            fixed = [name for name in options if getattr(roles, name)]
            require(not fixed, f"the model fixes its features, so drop --{''.join(fixed[:1])}")
            roles = model.select_own_columns(roles)
        else:
            model = make_detector(detector, **{"seed": config.seed, **parameters})
            if model.traits.compares_at_times and roles.context is None:
                context = None if roles.key is None else [roles.key]
                roles = replace(roles, context=context, key=None)
            time = None if roles.time is None else str(roles.time)
            model = wrap_in_context(model, parse_context_names(roles.context, time), time)
            model.check_parameters()
            roles = replace(
                roles,
                categories=model.traits.categories,
                takes_dates=model.traits.takes_dates,
                context_columns=model.context_columns,
            )
        has_incident_options = roles.key is not None or config.rules != IncidentRules()
        require(
            roles.time is not None or not has_incident_options,
            "--key, --min-duration, --cool-down and --budget need --time",
        )
        is_context = any(name.startswith(f"{roles.time}:") for name in model.context_columns)
        if is_context and not has_incident_options:
            roles = replace(roles, time=None)
        job = cls(model, roles, config.inherit_threshold(model))
        job.reject_options("period", "joint")
        return job

    def choose_strategy(self, site_count: int) -> str:
        if not self.config.is_fitted:
            return super().choose_strategy(site_count)
        return self._require_own_strategy(max(1, len(self.detector.get_required_sources())))

    def _require_own_strategy(self, site_count: int) -> str:
        own = self.traits.strategy
        require(
            super().choose_strategy(site_count) == own,
            f"fit and score work by {own}; use detect for the other strategies",
        )
        return own

    def explain_unmergeable(self) -> str | None:
        return replace(self.detector, contamination=self.config.contamination).get_merge_obstacle()

    def fit_model(self, dataset: Dataset) -> None:
        require(self.roles.time is None, "a model of rows has no use for --time; drop it")
        self._require_own_strategy(len(dataset.rows.names))
        self.detector.contamination = self.config.contamination
        if dataset.federation is not None:
            limit = run(fit_shared_model(self.detector, dataset))
            self.detector.finalize_fit(dataset.features, limit, None, dataset.offsets)
            return
        if dataset.label is not None:
            dataset.rows = run(select_normal_rows(dataset, dataset.label))
            if dataset.origin:
                dataset.origin["options"]["label"] = dataset.label
            self.detector.assume_normal_rows()
        self.detector.fit_dataset(dataset)

    async def load(self, dataset: Dataset) -> Sites:
        if self.config.is_fitted:
            dataset.rows = self.detector.load_own_rows(dataset)
        return dataset.rows

    async def _find_flags(self, model: Detector, dataset: Dataset, strategy: str) -> Findings:
        if dataset.federation is None:
            return await run_strategy(strategy, model, dataset.rows, self.config)
        fit = await fit_and_flag(model, dataset, self.config.threshold)
        own = await collect_findings(model, model, dataset.rows, fit.scored, fit.limit, self.config)
        return replace(own, total_counts=(fit.flagged_count, dataset.total_row_count))

    async def find_anomalies(self, dataset: Dataset, with_plots: bool) -> Outcome:
        config, rows = self.config, await self.load(dataset)
        model = self.detector if config.is_fitted else self.detector.clone_unfitted()
        strategy = self.choose_strategy(len(rows.names))
        builder = AnomalyTableBuilder.from_option(dataset, config.keep)
        timeline = dataset.time and await Timeline.from_dataset(dataset, config.rules)
        if config.is_fitted:
            await model.restore(rows.session)
        is_diagnosed = config.with_diagnosis and strategy != LOCAL
        findings, differences = await gather(
            self._find_flags(model, dataset, strategy),
            find_column_differences(dataset, config.seed or 0, is_diagnosed),
        )
        is_global, listed = findings.model is not None, findings.flagged.listed
        builder = replace(builder, preprocessor=model.get_preprocessor() if is_global else None)
        # A fit on every row has counted the gaps already.
        are_gaps_counted = is_global and not (
            config.sample or config.is_fitted or dataset.federation
        )
        reasons, view, unflagged_scores, *gaps = await gather(
            findings.explain(),
            run_local_models(model, rows, findings, config, with_plots),
            summarise_unflagged(findings, is_diagnosed),
            *([] if are_gaps_counted else [rows.reduce(count_gaps)]),
        )
        diagnosis = Diagnosis()
        if is_diagnosed:
            advice = format_site_advice(model.context_columns, config.is_fitted)
            diagnosis = await Diagnosis.from_flags(
                dataset, findings, reasons, differences, unflagged_scores, advice
            )
        details = diagnosis.build_group_column(dataset, listed, reasons)
        details |= model.get_details(listed.scores) if is_global else {}
        own_builder, incidents = builder, None
        if timeline:
            located = await timeline.locate_flags(listed.ids)
            details |= located.columns
            own_builder = builder.exclude_roles(time=dataset.time, key=dataset.key)
        verdicts = view.verdicts.get_names(listed.ids)
        anomalies = await own_builder.build_explained_table(listed, verdicts, reasons, details)
        # The usual values of all sites do not explain a local model's score.
        local_only = await builder.build_table(
            view.local_only.listed, "local-only", view.explanations, usual=UsualValues()
        )
        highlights = await build_highlights(own_builder, findings, diagnosis, anomalies)
        counts = gaps[0].value.tolist() if gaps else (model.n_incomplete_, model.n_infinite_)
        summary = dict(zip(("incomplete_rows", "infinite_rows"), counts, strict=True))
        summary |= {
            "differing_sites": diagnosis.differing_sites,
            "groups": diagnosis.groups,
            "warnings": diagnosis.list_warnings(dataset, model, config, findings.flagged.count),
        }
        if timeline:
            incidents = located.tabulate_incidents(anomalies)
            summary |= timeline.summarize_incidents(incidents)
        if is_global:
            summary["constant_columns"] = [dataset.features[i] for i in model.constant_columns_]
            summary |= model.summarise_findings(dataset.features)
            if not config.is_fitted:
                limit = findings.limits[rows.names[0]]
                model.finalize_fit(dataset.features, limit, dataset.origin, dataset.offsets)
                record_fitted_sites(model, dataset)
        plot_data, top = None, anomalies
        if with_plots and not len(listed):
            highest, reasons = await findings.find_highest(UNFLAGGED_ROWS)
            # --keep asks for the cells of flagged rows, and these are not.
            unflagged = replace(
                builder, kept=builder.kept * (config.keep is None), is_on_ledger=False
            )
            top = await unflagged.build_explained_table(highest.listed, "not flagged", reasons)
        if with_plots:
            arguments = (dataset, findings, view, top, local_only, reasons, builder.kept, config)
            plot_data = await gather_plot_data(*arguments, diagnosis.site_names)
        return Outcome(
            detector=findings.model,
            strategy=strategy,
            limits=findings.limits,
            flagged=findings.flagged,
            view=view,
            score_all=findings.score_all,
            anomalies=anomalies,
            highlights=highlights,
            local_only=local_only,
            summary=summary,
            incidents=incidents,
            incident_ranks=located.list_raised_ranks() if timeline else None,
            plot_data=plot_data,
        )
