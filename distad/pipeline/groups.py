"""Large groups of flagged rows with the same reasons, whose scores are apart from the unflagged."""

from dataclasses import dataclass

import numpy as np

from distad.arrays import Bools, Floats, Ints
from distad.detectors.reasons import WORDS, Reasons
from distad.pipeline.site_differences import ColumnKinds
from distad.summaries.scores import get_tie_tolerance

MIN_GROUP_ROWS = 50
_MIN_FRACTION_OF_FLAGGED = 0.1
_MAX_GROUPS = 3
# A token belongs to a group if it is at least this frequent, relative to the group's commonest.
_MIN_RELATIVE_FREQUENCY = 1 / 3
# It must also occur together with the commonest, in this fraction of its rows.
_MIN_COOCCURRENCE = 0.02
# A member needs two of the group's tokens, if at least this fraction of the candidates has two.
_MIN_FRACTION_WITH_PAIR = 0.97
# The gap below a group's lower quartile must exceed this many distances from there to its median.
# For a Gaussian group that is 2 standard deviations; an exponential tail has a ratio of 0.7.
_MIN_GAP_PER_SPREAD = 3.0
# It must also exceed this fraction of the distance from the mean unflagged score to the highest.
_MIN_GAP_PER_UNFLAGGED_RANGE = 0.25
_FENCE_QUARTILE_RANGES = 3.0
_KIND_COUNT = max(WORDS) + 1


@dataclass(frozen=True)
class UnflaggedScores:
    highest: float
    mean: float


@dataclass(frozen=True)
class GroupRule:
    """A member's first reason is among `tokens`, as are `min_matches` of its reasons in all.

    Its score is from `min_score` to `max_score`. A token encodes a column and a kind of reason.
    """

    tokens: Ints
    min_matches: int
    min_score: float
    max_score: float

    def match_scores(self, scores: Floats) -> Bools:
        return (scores >= self.min_score) & (scores <= self.max_score)

    def match_rows(self, tokens: Ints, scores: Floats) -> Bools:
        return (_count_matches(tokens, self.tokens) >= self.min_matches) & self.match_scores(scores)


def encode_tokens(reasons: Reasons) -> Ints:
    """(rows, reasons): a positive integer for each column and kind, or zero where unused."""
    kinds = reasons.plain_kinds
    return (reasons.columns.astype(np.int64) * _KIND_COUNT + kinds) * (kinds > 0)


def decode_tokens(tokens: Ints) -> ColumnKinds:
    return [divmod(token, _KIND_COUNT) for token in tokens.tolist()]


def find_common_tokens(tokens: Ints) -> Ints:
    """The most frequent token and those of comparable frequency, in descending order."""
    values, counts = np.unique(tokens[tokens > 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return values[order[counts[order] >= _MIN_RELATIVE_FREQUENCY * counts.max(initial=0)]]


def find_group_rules(tokens: Ints, scores: Floats, unflagged: UnflaggedScores) -> list[GroupRule]:
    """The rules of the largest groups among flagged rows with these `tokens` and `scores`."""
    min_size = max(MIN_GROUP_ROWS, _MIN_FRACTION_OF_FLAGGED * len(scores))
    found: list[tuple[int, GroupRule]] = []
    for _ in range(round(1 / _MIN_FRACTION_OF_FLAGGED)):
        common = find_common_tokens(tokens)
        if len(scores) < min_size or not len(common):
            break
        linked = _select_linked_tokens(tokens, common)
        is_examined = _count_matches(tokens, linked) > 0
        is_large = is_examined.sum() >= min_size
        if is_large and (bounds := _find_score_bounds(scores[is_examined], unflagged)):
            rule = _build_rule(tokens, scores, linked, *bounds)
            is_member = rule.match_rows(tokens, scores)
            is_examined |= is_member
            if is_member.sum() >= min_size:
                found.append((int(is_member.sum()), rule))
        tokens, scores = tokens[~is_examined], scores[~is_examined]
        tokens = np.where(tokens == common[0], 0, tokens)  # So that the next seed is another.
    return [rule for _, rule in sorted(found, key=lambda pair: -pair[0])[:_MAX_GROUPS]]


def assign_groups(rules: list[GroupRule], tokens: Ints, scores: Floats) -> Ints:
    """For each row, the 1-based index of the first rule that it matches, or zero."""
    numbers = np.zeros(len(scores), np.int64)
    for number, rule in enumerate(rules, 1):
        numbers[(numbers == 0) & rule.match_rows(tokens, scores)] = number
    return numbers


def _count_matches(tokens: Ints, group_tokens: Ints) -> Ints:
    """For each row, its tokens among `group_tokens`; zero if its first is not among them."""
    is_member = np.isin(tokens, group_tokens)
    return is_member.sum(axis=1) * is_member[:, 0]


def _select_linked_tokens(tokens: Ints, common: Ints) -> Ints:
    """Those of `common` that occur together with its first."""
    size = tokens.max() + 1
    together = np.bincount(tokens[(tokens == common[0]).any(axis=1)].ravel(), minlength=size)
    return common[together[common] >= _MIN_COOCCURRENCE * np.bincount(tokens.ravel())[common]]


def _build_rule(
    tokens: Ints, scores: Floats, linked: Ints, min_score: float, max_score: float
) -> GroupRule:
    """The rule for the rows in this range of scores whose reasons connect with `linked`."""
    tokens = tokens[(scores >= min_score) & (scores <= max_score)]
    members = _extend_tokens(tokens, linked)
    matches = _count_matches(tokens, members)
    needs_pair = np.sum(matches > 1) >= _MIN_FRACTION_WITH_PAIR * np.sum(matches > 0)
    return GroupRule(members, 1 + int(needs_pair), min_score, max_score)


def _extend_tokens(tokens: Ints, members: Ints) -> Ints:
    """Add each token whose rows, among those that it leads, mostly also have one of `members`."""
    leading, inverse, counts = np.unique(tokens[:, 0], return_inverse=True, return_counts=True)
    while True:
        linked_counts = np.bincount(inverse, np.isin(tokens, members).any(axis=1))
        added = np.setdiff1d(leading[(2 * linked_counts > counts) & (leading > 0)], members)
        if not len(added):
            return members
        members = np.append(members, added)


def _find_score_bounds(scores: Floats, unflagged: UnflaggedScores) -> tuple[float, float] | None:
    """The range of a group's scores, or None if they only continue the unflagged scores' tail."""
    lower, median, upper = np.quantile(scores, [0.25, 0.5, 0.75]).tolist()
    gap = lower - unflagged.highest
    min_gap = max(
        _MIN_GAP_PER_SPREAD * (median - lower),
        _MIN_GAP_PER_UNFLAGGED_RANGE * (unflagged.highest - unflagged.mean),
    )
    if gap <= min_gap + get_tie_tolerance(lower):
        return None
    margin = max(_FENCE_QUARTILE_RANGES * (upper - lower), gap / 2)
    return lower - margin, upper + margin
