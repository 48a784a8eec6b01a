"""What State raises."""


class StateError(RuntimeError):
    """A commit cannot be made, or the one that was kept does not fit this program."""


class StateLost(StateError):
    """The job has made commits, and none of them is left whole."""


# launcher/hook/uncaught.py knows it by this name.
class RankLostError(StateError):
    """Another rank has ended, or its node cannot be reached. The launcher's report names the cause."""
