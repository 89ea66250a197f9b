"""Matching the files on disk to their cursors, across renames, rotation and compression."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from distad.io.storage import File
from distad.streaming.cursors import FileCursor, get_inode, get_signature
from distad.streaming.fingerprints import compare_content, compute_file_checksum, count_copied_bytes
from distad.streaming.rotation import (
    get_compression,
    get_name_template,
    get_rotation_base,
    get_rotation_order,
    list_base_names,
    strip_compression,
)

_SECOND_NS = 10**9


@dataclass(frozen=True)
class Matches:
    """`changed` pairs each new, moved or modified file with its cursor, in reading order.

    Such a cursor has a `signature` only if nothing is left to read. `missing` are the cursors that
    no file matches any more, and `lost` are those of them whose files may have held unread rows.
    """

    changed: list[tuple[File, FileCursor]]
    missing: list[FileCursor]
    lost: list[FileCursor]


class StaleListing(FileNotFoundError):
    """The caller must list the files again, because they may have moved since its listing."""


class FileMatcher:
    """Matches by inode, then by content, then by name. Relative paths start at `directory`.

    A file that leaves the watched source is looked for among its siblings, and followed there.
    """

    def __init__(self, directory: Path, is_idle: Callable[[File], bool]) -> None:
        self._directory, self._is_idle = directory, is_idle
        # The signatures of copies and unrelated siblings, so that each is compared only once.
        self._ignored: dict[str, tuple[tuple[int, str], bool]] = {}
        # True until the changes that were made while the watch was stopped have been resolved.
        self._is_resuming = True
        # The mtimes of the cursors' directories when their entries were last scanned.
        self._scanned_mtimes: dict[str, int] = {}
        # The inode of each file in those directories, from before the current listing.
        self._snapshot: dict[str, int] | None = None

    def match_files(self, listed: list[File], cursors: dict[str, FileCursor]) -> Matches:
        """`listed` are the source's files. Raises FileNotFoundError if one moves meanwhile."""
        self._cursors, self._listed = cursors, {file.source for file in listed}
        self._files = {file.source: file for file in listed}
        self._matched: dict[str, FileCursor] = {}
        self._unmatched = dict(cursors)
        self._has_incomplete_file = False
        active = [cursor for cursor in cursors.values() if not cursor.is_closed]
        rotated = (cursor.source for cursor in active if cursor.rotated_from)
        self._add_files(source for source in rotated if (self._directory / source).is_file())
        for cursor in active:
            if (file := self._files.get(cursor.source)) and cursor.is_same_file(file):
                self._assign_cursor(file, cursor)
        mtimes, snapshot, self._snapshot = self._get_directory_mtimes(), self._snapshot, None
        if (
            mtimes != self._scanned_mtimes
            or len(self._matched) < len(active)
            or any(map(self._is_unresolved, self._files.values()))
        ):
            self._match_atomically(mtimes, snapshot)
        missing = [cursor for cursor in active if cursor.file_id in self._unmatched]
        if self._has_incomplete_file:  # It may turn out to hold the rows of a missing file.
            missing, mtimes = [], {}
        self._scanned_mtimes = mtimes
        lost = list(filter(self._may_have_lost_rows, missing))
        self._is_resuming = self._has_incomplete_file and self._is_resuming
        changed = [
            (self._files[source], cursor)
            for source, cursor in self._matched.items()
            if not cursor.signature or cursor is not cursors[cursor.file_id]
        ]
        return Matches(sorted(changed, key=self._get_reading_order), missing, lost)

    def _get_directory_mtimes(self) -> dict[str, int]:
        mtimes = {}
        for parent in {os.path.dirname(cursor.source) for cursor in self._cursors.values()}:  # noqa: PTH120
            with suppress(OSError):
                mtimes[parent] = (self._directory / parent).stat().st_mtime_ns
        return mtimes

    def _scan_directories(self, directories: Iterable[str]) -> dict[str, int]:
        inodes: dict[str, int] = {}
        for parent in directories:
            with suppress(OSError), os.scandir(self._directory / parent) as entries:
                prefix = parent.rstrip(os.sep) + os.sep if parent else ""
                inodes |= {prefix + x.name: x.inode() for x in entries if x.is_file()}
        return inodes

    def _match_atomically(self, directories: Iterable[str], before: dict[str, int] | None) -> None:
        """A rotation is several renames, so a match is valid only between two equal snapshots."""
        if before is None:
            self._snapshot = self._scan_directories(directories)
            raise StaleListing
        bases = {cursor.base_name for cursor in self._unmatched.values() if not cursor.is_closed}
        ignored = dict(self._ignored)
        try:
            self._match_remaining(before)
            bases.update(cursor.rotated_from for cursor in self._matched.values())
            changes = before.items() ^ self._scan_directories(directories).items()
            if any(bases & list_base_names(source) for source, _ in changes):
                raise StaleListing
        except FileNotFoundError:
            self._ignored = ignored
            raise

    def _get_ignore_key(self, file: File) -> tuple[tuple[int, str], bool]:
        return get_signature(file), file.source in self._listed

    def _ignore_file(self, file: File) -> None:
        self._ignored[file.source] = self._get_ignore_key(file)

    def _is_unresolved(self, file: File) -> bool:
        is_matched = file.source in self._matched
        return not is_matched and self._ignored.get(file.source) != self._get_ignore_key(file)

    def _list_unresolved(self) -> list[File]:
        files = filter(self._is_unresolved, self._files.values())
        return sorted(files, key=lambda file: _get_name_order(file.source))

    def _match_remaining(self, snapshot: dict[str, int]) -> None:
        displaced = [cursor for cursor in self._unmatched.values() if not cursor.is_closed]
        self._templates: dict[str, str] = {}
        self._add_templates(self._cursors.values())
        self._add_files(self._find_siblings(snapshot, displaced))
        # A copy is the only holder of its rows once the original is deleted or truncated.
        released_names = {cursor.base_name for cursor in displaced}
        released_names.update(x for x in self._listed if self._is_unresolved(self._files[x]))
        self._ignored = {
            source: key
            for source, key in self._ignored.items()
            if not (released_names and released_names & list_base_names(source))
            and (self._directory / source).exists()
        }
        self._match_renamed()
        undecided = self._match_content()
        self._add_new_cursors([file for file in self._list_unresolved() if file not in undecided])

    def _add_templates(self, cursors: Iterable[FileCursor]) -> None:
        for cursor in cursors:
            if cursor.rotated_from:
                self._templates[get_name_template(cursor.source)] = cursor.rotated_from

    def _get_rotation_base(self, source: str) -> str:
        """`log-2.csv` may be unrelated to `log.csv`, unless a rotation has had such a name."""
        base = get_rotation_base(source) or self._templates.get(get_name_template(source), "")
        return base if base in list_base_names(source) else ""

    def _add_files(self, sources: Iterable[str]) -> None:
        for source in sources:
            if source not in self._files:
                path = self._directory / source
                status = path.stat()
                version = str(status.st_mtime_ns)
                self._files[source] = File(source, str(path), "", status.st_size, version)

    def _find_siblings(self, snapshot: dict[str, int], displaced: list[FileCursor]) -> list[str]:
        """The unlisted files that have a displaced inode, or a name derived from a watched one."""
        displaced = [cursor for cursor in displaced if not self._is_excluded(cursor)]
        inodes = {cursor.inode for cursor in displaced}
        bases = {cursor.base_name for cursor in displaced} | self._listed
        bases.update(x.rotated_from for x in self._cursors.values() if x.rotated_from)
        return [
            source
            for source, inode in snapshot.items()
            if source not in self._files and (inode in inodes or bases & list_base_names(source))
        ]

    def _is_excluded(self, cursor: FileCursor) -> bool:
        """Whether the file is still there, but a restart with another source has dropped it."""
        is_unlisted = not cursor.rotated_from and cursor.source not in self._listed
        return is_unlisted and (self._directory / cursor.source).exists()

    def _match_renamed(self) -> None:
        by_inode = {cursor.inode: cursor for cursor in _sort_active_last(self._unmatched.values())}
        for file in self._list_unresolved():
            cursor = by_inode.get(get_inode(file))
            if not cursor or cursor.source == file.source or cursor.file_id not in self._unmatched:
                continue
            # Inodes are reused, and a header alone does not identify a file.
            is_plausible = (
                cursor.has_rows
                or file.source.startswith(cursor.base_name)
                or self._get_rotation_base(file.source) == cursor.base_name
                or (cursor.size and file.source in self._listed)
            )
            if is_plausible and cursor.is_prefix_of(file):
                self._assign_cursor(file, cursor)

    def _match_content(self) -> set[File]:
        """Returns the files that cannot be identified until their writers have finished."""
        by_base, by_compression = defaultdict(list), defaultdict(list)
        for cursor in self._cursors.values():
            if cursor.content.size:
                by_base[cursor.base_name].append(cursor)
                by_compression[get_compression(cursor.source)].append(cursor)
        by_source = {x.source: x for x in _sort_active_last(self._unmatched.values())}
        by_name = defaultdict(list)
        for file in self._files.values():
            by_name[strip_compression(file.source)].append(file)
        undecided = set()
        for file in self._list_unresolved():
            bases, compression = list_base_names(file.source), get_compression(file.source)
            prior = by_source.get(file.source)
            if not (prior and prior.file_id in self._unmatched and prior.is_prefix_of(file)):
                prior = None
            if prior and (prior.has_rows or prior.rotated_from):
                self._assign_cursor(file, prior)
                continue
            related = [cursor for base in bases for cursor in by_base.get(base, ())]
            if any(self._is_copy(file, other) for base in bases for other in by_name.get(base, ())):
                self._ignore_file(file)
                # A rotated file with only a header is a prefix of every later one.
                related = [x for x in related if x.rotated_from and not x.has_rows]
            is_decided = self._compare_cursors(file, related, is_related=True)
            self._has_incomplete_file |= not is_decided
            if is_decided and self._is_unresolved(file) and file.source in self._listed:
                others = [x for key, xs in by_compression.items() if key != compression for x in xs]
                is_decided = self._compare_cursors(file, others, is_related=False)
            if not is_decided:
                undecided.add(file)
            elif prior and prior.file_id in self._unmatched and self._is_unresolved(file):
                self._assign_cursor(file, prior)
        return undecided

    def _is_copy(self, file: File, original: File) -> bool:
        """As during compression, or between the two steps of logrotate's `copytruncate`."""
        has_same_name = strip_compression(file.source) == strip_compression(original.source)
        if has_same_name and not (
            original.source in self._matched or original.source < file.source
        ):
            return False
        is_watched = original.source in self._listed or original.source in self._matched
        if file.source in self._listed and not is_watched:
            return False
        size, cursor = count_copied_bytes(file, original), self._matched.get(original.source)
        if size is None and cursor and not cursor.is_prefix_of(original):
            raise StaleListing
        # A compressed file with no readable byte may be damaged, which has to be reported.
        return size is not None and (size > 0 or has_same_name or not get_compression(file.source))

    def _compare_cursors(self, file: File, cursors: list[FileCursor], is_related: bool) -> bool:
        """Assign `file` the cursor with the longest prefix of it. Returns False if undecidable."""
        # Cursors that are already matched serve only to recognise partial copies of their files.
        cursors = [cursor for cursor in cursors if is_related or cursor.file_id in self._unmatched]
        cursors.sort(key=lambda cursor: (cursor.file_id in self._unmatched, not cursor.is_closed))
        candidates = {x.content: x for x in cursors if self._may_continue(file, x)}
        result = compare_content(file, candidates)
        if result.has_error and not self._is_idle(file):
            return False
        for content in reversed(result.prefixes):
            is_distinctive = is_related or not content.is_short or content.size == result.head_size
            if is_distinctive and candidates[content].file_id in self._unmatched:
                self._assign_cursor(file, candidates[content])
                return True
        # A copy that was taken before the original's last rows were written has no unread row.
        if is_related and any(
            content.head_size
            and (result.has_error or int(file.version) <= candidates[content].live_mtime_ns)
            for content in result.longer
        ):
            self._ignore_file(file)
        return True

    def _may_continue(self, file: File, cursor: FileCursor) -> bool:
        """A cursor without rows matches every file with its header, so it needs more evidence."""
        if cursor.has_rows:
            return True
        mtime_ns, previous_ns = int(file.version), cursor.live_mtime_ns
        # bzip2 preserves an mtime only to the second.
        is_recent = mtime_ns >= previous_ns or mtime_ns == previous_ns - previous_ns % _SECOND_NS
        return is_recent and (
            file.source in self._listed or self._get_rotation_base(file.source) == cursor.base_name
        )

    def _add_new_cursors(self, files: list[File]) -> None:
        """For new files of the source, and files that were created and rotated between scans."""
        # A rotation without a cursor is unread, unless it predates the first cursor of its base.
        first_seen_ns: dict[str, int] = {}
        for cursor in [*self._matched.values(), *self._unmatched.values()]:
            # The value from before this scan, which only a format 1 cursor may lack.
            if mtime_ns := self._cursors[cursor.file_id].live_mtime_ns or cursor.live_mtime_ns:
                base = cursor.rotated_from or cursor.source
                first_seen_ns[base] = min(first_seen_ns.get(base, mtime_ns), mtime_ns)
        self._add_templates(self._matched.values())
        by_inode = {x.inode: source for source, x in self._matched.items() if x.inode}
        file_ids = set(self._cursors)
        bases = {file: self._get_rotation_base(file.source) for file in files}
        for file in files:
            # A listed file is a rotation only if its name is unambiguous and its base is watched.
            is_watched = bases[file] in self._listed or bases[file] in first_seen_ns
            if file.source in self._listed and not (is_watched and get_rotation_base(file.source)):
                bases[file] = ""
        for file in sorted(files, key=lambda file: _get_name_order(file.source, bases[file])):
            base, inode, mtime_ns = bases[file], get_inode(file), int(file.version)
            if file.source not in self._listed and mtime_ns <= first_seen_ns.get(base, mtime_ns):
                self._ignore_file(file)
                continue
            if inode in by_inode and Path(file.path).samefile(self._files[by_inode[inode]].path):
                continue  # A link to a file that already has a cursor.
            name = file.source if file.source in self._listed else base
            file_id = next(x for index in count() if (x := f"{index}:{name}") not in file_ids)
            file_ids.add(file_id)
            by_inode |= {inode: file.source} if inode else {}
            self._matched[file.source] = FileCursor(
                file.source, file_id, inode, rotated_from=base, live_mtime_ns=mtime_ns
            )

    def _assign_cursor(self, file: File, cursor: FileCursor) -> None:
        del self._unmatched[cursor.file_id]
        is_read = cursor.signature == get_signature(file)
        if is_read and cursor.source == file.source and not cursor.is_closed:
            self._matched[file.source] = cursor
            return
        base = cursor.rotated_from
        if cursor.source != file.source:
            base = cursor.base_name
            rotated_names = list_base_names(file.source) - {strip_compression(file.source)}
            base = "" if file.source in self._listed and base not in rotated_names else base
        if not cursor.is_prefix_of(file):  # The content is equal, but the compression is not.
            size = file.size if get_compression(file.source) else cursor.content.size
            cursor = replace(cursor, size=size, checksum=compute_file_checksum(file, size))
        self._matched[file.source] = replace(
            cursor,
            source=file.source,
            inode=get_inode(file),
            signature=cursor.signature if is_read else None,
            rotated_from=base,
            live_mtime_ns=(cursor.live_mtime_ns if base else 0) or int(file.version),
            is_closed=False,
        )

    def _may_have_lost_rows(self, cursor: FileCursor) -> bool:
        # An empty cursor matches no content, so its rotated file is read under a new cursor.
        if self._is_excluded(cursor) or (cursor.rotated_from and not cursor.size):
            return False
        is_archived = cursor.rotated_from or get_compression(cursor.source)
        could_grow = cursor.separator and not is_archived
        is_replaced = cursor.source in self._files
        return not cursor.signature or bool(could_grow and (self._is_resuming or is_replaced))

    def _get_reading_order(self, match: tuple[File, FileCursor]) -> tuple[object, ...]:
        """By name, except that the rotations of a file precede it, oldest first."""
        file, cursor = match
        previous = self._cursors.get(cursor.file_id)
        if previous and (cursor.rotated_from or previous.source != file.source):
            base = cursor.rotated_from or previous.source
            return base.split("/"), -1, (cursor.live_mtime_ns,), _get_name_order(file.source, base)
        return _get_name_order(file.source, cursor.rotated_from)


def _get_name_order(source: str, base: str = "") -> tuple[list[str], int, tuple[int, ...], str]:
    if base := base or get_rotation_base(source) or "":
        return base.split("/"), 0, get_rotation_order(source, base), source
    return source.split("/"), 1, (), source


def _sort_active_last(cursors: Iterable[FileCursor]) -> list[FileCursor]:
    """In a dict that is built in this order, an active cursor replaces a closed one."""
    return sorted(cursors, key=lambda cursor: not cursor.is_closed)
