"""The `projects` of a document, which the command line adds for Compose files."""

from pydantic import Field

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.values import Flag, Name, Text
from serviced_sched.model.project import MAX_MARKS, Project

_LONGEST_TEXT = 200  # each of the app's services stores them


class ProjectEntry(Entry):
    """Where an app's Compose files are."""

    app: Name
    folder: Text = Field(description="For messages.")
    marks: tuple[Text, ...] = Field((), description="Checkouts of one project share some.")
    named_by_folder: Flag = Field(False, description="It may not change another project's app.")

    def project(self) -> Project:
        marks = tuple(mark[:_LONGEST_TEXT] for mark in self.marks[:MAX_MARKS])
        return Project(self.folder[-_LONGEST_TEXT:], marks, self.named_by_folder)
