"""The lowercase file name suffixes of the label formats, for both file discovery and reader selection."""

JSON_SUFFIX = ".json"
JSONL_SUFFIX = ".jsonl"
PARQUET_SUFFIX = ".parquet"
ARROW_SUFFIX = ".arrow"
STM_SUFFIX = ".stm"
RTTM_SUFFIX = ".rttm"
SRT_SUFFIX = ".srt"
VTT_SUFFIX = ".vtt"
TEXT_SUFFIX = ".txt"
LAB_SUFFIX = ".lab"
TEXTGRID_SUFFIX = ".textgrid"
ELAN_SUFFIX = ".eaf"
LIBRISPEECH_SUFFIX = ".trans.txt"

JSON_SUFFIXES = (JSON_SUFFIX, JSONL_SUFFIX)
COMPRESSED_JSON_SUFFIXES = tuple(f"{suffix}.gz" for suffix in JSON_SUFFIXES)
ARROW_SUFFIXES = (PARQUET_SUFFIX, ARROW_SUFFIX)
TABLE_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUBTITLE_SUFFIXES = (SRT_SUFFIX, VTT_SUFFIX)
PLAIN_TEXT_SUFFIXES = (TEXT_SUFFIX, LAB_SUFFIX)

MANIFEST_SUFFIXES = (*JSON_SUFFIXES, STM_SUFFIX, *ARROW_SUFFIXES)
"""The formats, other than tables and workbooks, that can specify their audio paths."""

TRANSCRIPT_SUFFIXES = (*SUBTITLE_SUFFIXES, TEXT_SUFFIX, TEXTGRID_SUFFIX, ELAN_SUFFIX, LAB_SUFFIX)
"""The formats that label the audio file with the same stem, in order of precedence."""
