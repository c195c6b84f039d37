"""Parse container structure that FFmpeg does not expose: declared file sizes, and Ogg links and end pages."""

import itertools
import mmap
import re
import struct
from pathlib import Path

# Covers every size field that is parsed here. Apple pads the header of a CAF file to this size.
HEADER_BYTES = 4096
# A file that was written to a pipe has a size of 2 GB or more in a 32-bit field, as a placeholder.
MIN_PLACEHOLDER_SIZE = 0x7FFF0000

FORMATS_BY_SIGNATURE = {b"fLaC": "flac", b"OggS": "ogg", b"\x1a\x45\xdf\xa3": "matroska"}
# Layer III of MPEG-1 and MPEG-2, without a CRC.
MP3_FRAME_SIGNATURES = (b"\xff\xfb", b"\xff\xf3")
MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
ASF_FILE_PROPERTIES_ID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")

OGG_PAGE_SIGNATURE = b"OggS\x00"
OGG_FIRST_PAGE_SIGNATURE = OGG_PAGE_SIGNATURE + b"\x02"
OGG_END_OF_STREAM_FLAG = 0x04
OGG_PAGE_HEADER_BYTES = 27


def read_header(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(HEADER_BYTES)


def identify_format(header: bytes) -> str | None:
    """Return the demuxer for an unambiguous signature. FFmpeg's own probing tries hundreds of demuxers."""
    if header.startswith(b"RIFF") and header[8:12] == b"WAVE":
        return "wav"
    if header[4:8] == b"ftyp":
        return "mov"
    if header.startswith(MP3_FRAME_SIGNATURES, parse_id3_size(header)):
        return "mp3"
    return FORMATS_BY_SIGNATURE.get(header[:4])


def parse_declared_size(header: bytes) -> float:
    """Return the file size in bytes that `header` declares, or 0 if it declares none."""
    match header[:4]:
        case b"RIFF":  # WAV and AVI
            return _ignore_placeholder(int.from_bytes(header[4:8], "little"))
        case b"FORM" | b"RIFX":  # AIFF and big-endian WAV
            return _ignore_placeholder(int.from_bytes(header[4:8]))
        case b".snd":
            return _ignore_placeholder(int.from_bytes(header[8:12]))
        case b"RF64" | b"BW64":
            return _parse_size64(header[20:28])
        case b"riff":  # Wave64
            return _parse_size64(header[16:24])
        case b"\x1a\x45\xdf\xa3":
            return _parse_matroska_size(header)
        case b"\x30\x26\xb2\x75":
            _, _, properties = header.partition(ASF_FILE_PROPERTIES_ID)
            return _parse_size64(properties[24:32])
        case b"caff":
            _, _, data_chunk = header.partition(b"data")
            return _parse_size64(data_chunk[:8][::-1])
        case b"FLV\x01":
            _, _, size_field = header.partition(b"filesize\x00")
            return struct.unpack_from(">d", size_field)[0] if len(size_field) >= 8 else 0
        case b"NIST":
            return _parse_sphere_size(header.partition(b"end_head")[0])
    return 0


def _ignore_placeholder(size: int) -> int:
    return 0 if size >= MIN_PLACEHOLDER_SIZE else size


def _parse_size64(field: bytes) -> int:
    """Parse the little-endian 64-bit size in `field`. Returns 0 for a placeholder: -1 or the largest signed value."""
    size = int.from_bytes(field, "little")
    return 0 if size >= 2**63 - 1 else size


def _parse_matroska_size(header: bytes) -> int:
    """Parse the segment size, a variable-length integer. Returns 0 if all bits are set, as in a live recording."""
    _, _, segment = header.partition(MATROSKA_SEGMENT_ID)
    if not segment:
        return 0
    byte_count = 9 - segment[0].bit_length()
    unknown_size = (1 << 7 * byte_count) - 1
    size = int.from_bytes(segment[:byte_count]) & unknown_size
    return 0 if size == unknown_size else size


def _parse_sphere_size(header: bytes) -> int:
    if b"embedded-" in header:  # Compressed samples.
        return 0
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -\w+ (\d+)\s", header)}
    return fields.get(b"sample_count", 0) * fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)


def parse_id3_size(header: bytes) -> int:
    """Return the size in bytes of a leading ID3v2 tag, or 0 without one."""
    if not header.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:10])))


def find_ogg_links(path: Path) -> list[range]:
    """Return the byte range of each link. A chained file, such as a concatenation, has more than one."""
    with path.open("rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        link_offsets = [0]
        page_end = _find_page_end(content, 0)
        while (offset := content.find(OGG_FIRST_PAGE_SIGNATURE, page_end)) >= 0:
            # Adjacent first pages belong to the multiplexed streams of one link.
            if offset > page_end:
                link_offsets.append(offset)
            page_end = _find_page_end(content, offset)
        return [range(start, stop) for start, stop in itertools.pairwise([*link_offsets, len(content)])]


def has_ogg_end_page(path: Path) -> bool:
    with path.open("rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = content.rfind(OGG_PAGE_SIGNATURE)
        if _find_page_end(content, offset) > len(content):
            return False
        return bool(content[offset + len(OGG_PAGE_SIGNATURE)] & OGG_END_OF_STREAM_FLAG)


def _find_page_end(content: mmap.mmap, offset: int) -> int:
    """Return the end offset of the page at `offset`. It exceeds the length of `content` if the page is truncated."""
    table_start = offset + OGG_PAGE_HEADER_BYTES
    table_end = table_start + int.from_bytes(content[table_start - 1 : table_start])
    return table_end + sum(content[table_start:table_end])
