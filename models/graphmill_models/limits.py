"""Fixed limits, each set well above real use. Past one, a request is refused before any work."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

INLINE_BYTES = 64 * KIB
"""A larger tensor travels as a blob. A larger task skips the broker: its worker fetches it."""

DIRECT_BYTES = MIB
"""A larger blob goes straight to or from a bucket, if the scheduler keeps its blobs in one."""

DIRECT_UPLOAD_BYTES = 5 * GIB
"""The most that S3 takes in one PUT, or copies in one. A larger blob goes by the scheduler."""

REQUEST_BYTES = 64 * MIB
REQUEST_VALUES = 4_000_000
TENSOR_BYTES = 64 * GIB
TENSOR_RANK = 32
JOBS_PER_REQUEST = 4096
TAGS = 32
PAGE_SIZE = 1000
POLL_SECONDS = 30.0

TEXT_BYTES = 4 * MIB
ITEM_ROWS = 1024
"""The windows, candidate labels or documents of one raw item."""
ITEM_TOKENS = 2**19
"""In all of those rows, with their padding."""
IMAGE_BYTES = 32 * MIB
IMAGE_PIXELS = 2**26
AUDIO_BYTES = 2 * GIB
AUDIO_HOURS = 24
PARAMS_BYTES = 16 * KIB
UPLOAD_BYTES = 512 * MIB
"""A file in a form, as OpenAI's routes take one."""
CODEC_FILE_BYTES = 256 * MIB

GRAPH_BYTES = 256 * MIB
GRAPH_NODES = 500_000
GRAPH_NESTING = 16
ARCHIVE_EXPANSION = 200


def size_text(count: float) -> str:
    """A number of bytes as people say it, such as `1.5 GiB`."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"
