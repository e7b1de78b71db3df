"""A saved `FileList`, and the purposes that are hashed with a seed to order its files."""

from typing import TypedDict

FORMAT = "jaxstream-files"
VERSION = 1

SAMPLE = "files"
LABELS = "labels"
FILES_OF_LABEL = "files of {}"


class SavedFileList(TypedDict):
    root: str
    names: list[str]
    labels: list[str | int | float | bool | None] | None
    classes: list[str | int | float | bool | None]
