"""Lists data files on a disk, in S3 or on the hub, and reads the records in a range of their bytes.

Nothing here imports torch, and pyarrow is imported only when a file needs it.
"""

from orchestrator.data.files.data_file import DataFile
from orchestrator.data.files.formats.interface import BadRecord
from orchestrator.data.files.listing import add_checksums, check_files, checksum_of, list_again, list_files
from orchestrator.data.files.ranged_file import PIECE_BYTES
from orchestrator.data.files.records import (
    can_split,
    cut_points,
    least_range_bytes,
    locate_record,
    name_record,
    read_records,
)

__all__ = [
    "PIECE_BYTES",
    "BadRecord",
    "DataFile",
    "add_checksums",
    "can_split",
    "check_files",
    "checksum_of",
    "cut_points",
    "least_range_bytes",
    "list_again",
    "list_files",
    "locate_record",
    "name_record",
    "read_records",
]
