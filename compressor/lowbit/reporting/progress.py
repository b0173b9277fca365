"""The callbacks through which a long job reports its progress and warnings."""


class Progress:
    """Ignores everything. Subclass it to show progress; calls come from the calling thread."""

    def start(self, stage: str, total: int | None = None, unit: str = "bytes") -> None:
        """A new stage begins, and the one before it is over."""

    def advance(self, done: int) -> None:
        """That many more of the stage's units are done."""

    def warn(self, message: str) -> None:
        """Something that the user should know before the work ends. The report repeats it."""

    def sample(self, purpose: str, words: str) -> None:
        """The start of the user's first sample, as the model sees it. It is private: keep it out of files."""

    def published(self, words: str) -> None:
        """The job has written or uploaded its result. `words` are what to tell the user if it is stopped after this."""
