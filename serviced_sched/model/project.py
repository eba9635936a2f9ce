"""Where an app's Compose files came from, so that another project cannot replace it by accident."""

from serviced_sched.model.value import Value

GIT_MARK, FOLDER_MARK = "git:", "folder:"
MAX_MARKS = 24  # only the newest are kept, as each CI job may use a new folder


class Project(Value, frozen=True):
    """A Compose project. Two folders hold the same project if they have a mark in common."""

    folder: str  # for messages, like laptop:/home/ann/shop
    marks: tuple[str, ...] = ()  # digests of the folder's location and of its Git repository
    named_by_folder: bool = False  # the app's name is only the default, from the folder's name

    @property
    def is_in_git(self) -> bool:
        return any(mark.startswith(GIT_MARK) for mark in self.marks)
