"""The job for sequence detectors."""

from dataclasses import dataclass, replace
from typing import Any, Self

from distad.detectors.collective.base import CollectiveRoles
from distad.detectors.collective.lists import convert_to_tables
from distad.detectors.collective.sequence_data import SequenceData
from distad.detectors.collective.sequence_model import SequenceDetector
from distad.detectors.registry import make_detector
from distad.detectors.traits import DATA_EXCHANGE
from distad.errors import require
from distad.pipeline.collective.tables import SequenceTables
from distad.pipeline.job import Job, JobConfig, Outcome
from distad.pipeline.local import run_local_models
from distad.pipeline.strategies import run_strategy
from distad.sites import Sites, gather, run
from distad.sites.dataset import ColumnRoles, Dataset


@dataclass(frozen=True)
class SequenceJob(Job):
    detector: SequenceDetector

    @classmethod
    def from_options(
        cls, detector: Any, roles: ColumnRoles, config: JobConfig, parameters: dict[str, Any]
    ) -> Self:
        model = detector
        if config.is_fitted:
            require(
                config.strategy in (None, model.traits.strategy) and config.sample is None,
                "a fitted model goes out to the sites; use detect for the other strategies",
            )
        else:
            if config.has_count:
                parameters |= {"alpha": None, "contamination": config.contamination}
            model = make_detector(detector, **{"seed": config.seed, **parameters})
            model.check_parameters()
        job = cls(
            model, CollectiveRoles(**vars(roles), detector=model), config.inherit_threshold(model)
        )
        job.reject_options("context", "period", "joint", "min_duration", "cool_down", "budget")
        return job

    def bind_data(self, data: Any) -> tuple[Job, Any]:
        job = self
        if self.config.is_fitted:  # Lists of symbols have none of the model's columns.
            job = replace(self, roles=self.detector.select_own_columns(self.roles, data))
        return job, job.adapt_data(convert_to_tables(data))

    def choose_strategy(self, site_count: int) -> str:
        """A fitted model sends no rows, so it needs no explicit strategy."""
        return super().choose_strategy(1 if self.config.is_fitted else site_count)

    def explain_unmergeable(self) -> str:
        return self.detector.get_merge_obstacle()

    def fit_model(self, dataset: Dataset) -> None:
        strategy, config = self.choose_strategy(len(dataset.rows.names)), self.config
        usable = dict.fromkeys([self.traits.strategy, DATA_EXCHANGE])
        require(
            strategy in usable, f"fit works by {' or '.join(usable)}; use detect for the others"
        )
        run(self.detector.fit_dataset(dataset, strategy, config.sample, config.seed or 0))

    async def load(self, dataset: Dataset) -> Sites:
        return (await SequenceData.from_dataset(dataset)).sequences

    async def find_anomalies(self, dataset: Dataset, with_plots: bool) -> Outcome:
        """`with_plots` has no effect, since the report plots only the listed anomalies."""
        config, strategy = self.config, self.choose_strategy(len(dataset.rows.names))
        model = self.detector if config.is_fitted else self.detector.clone_unfitted()
        data = await SequenceData.from_dataset(dataset)
        if not config.is_fitted:
            data.require_sequences()
        findings = await run_strategy(strategy, model, data.sequences, config)
        evaluated = None if config.is_fitted else findings.evaluated
        reasons, view, *_ = await gather(
            findings.explain(),
            run_local_models(model, data.sequences, findings, config),
            *([model.finalize_fit(dataset, *evaluated)] if evaluated else []),
        )

        async def score_all() -> Sites:
            return data.broadcast_to_rows(await findings.score_all())

        tables, listed = SequenceTables(dataset, data, config), findings.flagged.listed
        count = data.sequences.n_rows
        summary = {"unit": "sequence", "sequences": count, "asked": config.threshold.count(count)}
        summary |= {
            "key": dataset.key,
            "time": dataset.time,
            "incomplete_rows": data.incomplete_count,
        }
        if config.sample is not None and config.sample >= count:
            summary["exact"] = True
        return Outcome(
            detector=findings.model,
            strategy=strategy,
            limits=findings.limits,
            flagged=findings.flagged,
            view=view,
            score_all=score_all,
            anomalies=await tables.build_table(
                listed, view.verdicts.get_names(listed.ids), reasons
            ),
            local_only=await tables.build_table(
                view.local_only.listed, "local-only", view.explanations
            ),
            summary=summary,
        )
