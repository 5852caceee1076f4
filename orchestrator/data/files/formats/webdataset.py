"""WebDataset: a tar in which neighbouring members with the same name up to the first dot form a record.

A record belongs to the range that holds the last header of the record before it. A reader that starts in the
middle of a file cannot know whether the first member that it finds begins a record, but it sees where that
record ends.
"""

import contextlib
import io
import itertools
import json
import math
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from orchestrator.data.files.formats.interface import BadRecord, Reader, Record, lacking

KEY = "__key__"
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": lambda data: data.decode("utf-8-sig"),
    "json": json.loads,
    "cls": int,
}
_LOOK_BACK_BYTES = 2**13  # A long name lies in blocks of its own, just before its member's header.
_HEADER_CHECKSUM = re.compile(rb"[0-7 ]{6}[\0 0-7][\0 ]")
_SAMPLED_RECORDS = 4
_RECORDS_PER_RANGE = 32  # The readers on both sides of a range's end read the same two or three records.


class _Member(NamedTuple):
    key: str
    field: str
    data: bytes | None  # A link has none.
    offset: int  # Of its header.


class _Header(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, which would drop records silently."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            is_zeros = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
            is_end = isinstance(error, tarfile.EmptyHeaderError)  # type: ignore[attr-defined]
            if not is_zeros and not (is_end and getattr(archive, "is_after_zeros", False)):
                raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None
            archive.is_after_zeros = True
            raise
        archive.is_after_zeros = False
        return header


class WebDatasetReader(Reader):
    def records(self, columns: Sequence[str] | None, skip: int) -> Iterator[Record | BadRecord]:
        for number, members in itertools.islice(enumerate(self._samples()), skip, None):
            yield self._decode(self._place(number, members[0]), members, columns)

    def name(self, number: int, record: Record) -> str:
        return super().name(number, record) + (f" ({record[KEY]!r})" if KEY in record else "")

    def locate(self, number: int) -> str:
        return self._place(number, next(itertools.islice(self._samples(), number, None))[0])

    def least_range_bytes(self) -> int:
        """Judges by the first records. If they hold tars, the file must be read whole."""
        samples = itertools.islice(self._samples(), _SAMPLED_RECORDS) if self.file.size else ()
        members = [member for sample in samples for member in sample]
        if not members or any(_holds_header(member.data or b"") for member in members):
            return self.file.size
        record_bytes = (members[-1].offset + len(members[-1].data or b"")) // _SAMPLED_RECORDS
        return min(_RECORDS_PER_RANGE * (record_bytes + _LOOK_BACK_BYTES), self.file.size)

    def _decode(
        self, place: str, members: Sequence[_Member], columns: Sequence[str] | None
    ) -> Record | BadRecord:
        record = {KEY: members[0].key}
        for _, field, data, _ in members:
            if field in record or data is None:
                problem = "comes twice" if data is not None else "is a link. Use tar -h --hard-dereference"
                return self._bad_record(place, f"its .{field} {problem}.")
            is_wanted = columns is None or field in columns
            try:
                record[field] = _DECODERS.get(field.rpartition(".")[2], bytes)(data) if is_wanted else ""
            except ValueError as error:
                return self._bad_record(place, f"its .{field} cannot be read ({error}).")
        if complaint := lacking(columns, record):
            return self._bad_record(place, complaint)
        return record if columns is None else {name: record[name] for name in columns}

    def _place(self, number: int, first: _Member) -> str:
        if self.start:
            return f"the sample at byte {first.offset} ({first.key!r})"
        return f"sample {number + 1} ({first.key!r})"

    def _samples(self) -> Iterator[list[_Member]]:
        stop = math.inf if self.compression else self.stop
        last_offset = 0
        for _, group in itertools.groupby(self._members(), lambda member: member.key):
            members = list(group)
            if last_offset >= self.start:
                yield members
            if (last_offset := members[-1].offset) >= stop:
                return

    def _members(self) -> Iterator[_Member]:
        for name, data, offset in self._entries():
            folder, slash, base = name.removeprefix("./").rpartition("/")
            stem, _, field = base.partition(".")
            if stem and field:  # Not a README, nor a ._name file of macOS.
                yield _Member(folder + slash + stem, field.lower(), data, offset)

    def _entries(self) -> Iterator[tuple[str, bytes | None, int]]:
        """Yields the name, the bytes and the header's offset of all but folders, up to the file's end."""
        first = max(self.start - _LOOK_BACK_BYTES, 0) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        try:
            with self._open(first, self.stop) as stream:
                if first and (first := self._go_to_header(stream, first)) >= self.stop:
                    return
                # Reading on past blocks of zeros serves archives that were joined with `cat`.
                with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, ignore_zeros=True) as archive:
                    while member := archive.next():
                        archive.members.clear()  # type: ignore[attr-defined]  # It would grow with the file.
                        content = archive.extractfile(member) if member.isfile() else None
                        data, offset = content.read() if content else None, first + member.offset_data
                        self._refuse_inner_tar(member.name, data or b"", offset)
                        if not member.isdir():
                            yield member.name, data, offset - tarfile.BLOCKSIZE
        except tarfile.TarError as error:
            reason = f"{error}, in the part from byte {first} on" if first else error
            raise self._damaged("tar", reason) from None

    def _go_to_header(self, stream: io.BufferedReader, offset: int) -> int:
        """Returns the offset of the first header from `offset` on, or one past the range if it has none."""
        while offset < self.stop and not _holds_header(stream.read(tarfile.BLOCKSIZE)):
            offset += tarfile.BLOCKSIZE
        stream.seek(offset)
        return offset

    def _refuse_inner_tar(self, name: str, data: bytes, offset: int) -> None:
        """The next range's reader would take the headers in such a member for those of the file."""
        next_start = self.stop - _LOOK_BACK_BYTES - tarfile.BLOCKSIZE
        if self.stop < self.file.size and offset + len(data) > next_start and _holds_header(data):
            raise self._bad(
                f"member {name!r}",
                "it holds a tar of its own, which readers that share the file would take for records. "
                "Compress that member, or leave it out.",
            )


def _holds_header(data: bytes) -> bool:
    for at in range(0, len(data), tarfile.BLOCKSIZE):
        if _HEADER_CHECKSUM.match(data, at + 148):
            with contextlib.suppress(tarfile.HeaderError):
                tarfile.TarInfo.frombuf(data[at : at + tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
                return True
    return False
