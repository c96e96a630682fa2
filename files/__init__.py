"""Plumbing: what users see when things go wrong, writes that a crash cannot cut, and downloads."""

from files.errors import UserError, cause, command, notice, printable, reading
from files.writes import atomic, write_json, write_text
lazy from files.downloads import REDOWNLOAD, existing, fetch, unpacked
