"""Parses subject ids, recording ids and dates from directory and file names."""

import re
from typing import NamedTuple

from fastssl_pipelines.sources.name_parsing import RECORDING_WORDS, SUBJECT_WORDS

_ID_WORDS = "|".join(sorted(SUBJECT_WORDS | RECORDING_WORDS | {"case", "sub", "subj", "pat", "vid", "seq"}))
_ID = re.compile(rf"(?<![a-z])({_ID_WORDS})(?:[-_ ]?id)?[-_ =#]?([a-z]{{0,3}}\d[a-z\d]*)")
_LETTER_ID = re.compile(rf"({'|'.join(sorted(SUBJECT_WORDS))})[-_ ]([a-z])")
_FRAME = re.compile(r"(.*?)[-_. ]*(?<![a-z])frame[-_ ]?\d+(?!\d)")
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_FULL_DATE = re.compile(
    rf"(?<!\d)(?:{_YEAR}([-_.]?){_MONTH}\1{_DAY}|{_YEAR}([-_.])\d\d?\2\d\d?|\d\d?([-_.])\d\d?\3{_YEAR})(?:\d{{6}})?(?!\d)"
)
_MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?)"
)
_PARTIAL_DATE = re.compile(
    rf"{_YEAR}(?:[-_. ]?(?:{_MONTH}|{_MONTH_NAME}(?:[-_. ]\d\d?)?))?|(?:\d\d?[-_. ]?)?{_MONTH_NAME}[-_., \d]*{_YEAR}"
    rf"|[12]\d{_MONTH}{_DAY}"  # YYMMDD, which may as well be a serial number
)
DATE_COMPONENT = re.compile(rf"[1-9]|{_DAY}|(?:\d\d?[-_ ])?{_MONTH_NAME}", re.IGNORECASE)
"""A month or day directory below a year directory."""


class Identifier(NamedTuple):
    kind: str
    value: str

    @property
    def is_subject(self) -> bool:
        """Subject ids are unique within a source. Recording ids may restart in each directory."""
        return self.kind not in RECORDING_WORDS | {"vid", "seq", "case"}


def parse_identifier(name: str) -> Identifier | None:
    """Return the first subject id in `name` (`Patient_017_left` gives patient 17), or else its first recording id."""
    name = name.lower()
    matches = _ID.findall(name) or ([match.groups()] if (match := _LETTER_ID.fullmatch(name)) else [])
    identifiers = [Identifier(kind, value.lstrip("0") or "0") for kind, value in matches]
    return max(identifiers, key=lambda identifier: identifier.is_subject, default=None)


def parse_video_name(file_name: str) -> str | None:
    """Return the text before the frame index: `harbor` for `harbor_frame_0012.jpg`, None without a frame index."""
    match = _FRAME.match(file_name.lower())
    return match[1] if match else None


def has_full_date(name: str) -> bool:
    return bool(_FULL_DATE.search(name))


def is_date(name: str) -> bool:
    return has_full_date(name) or bool(_PARTIAL_DATE.fullmatch(name.lower()))
