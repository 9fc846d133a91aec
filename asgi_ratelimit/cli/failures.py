"""The ways in which a command gives up, and their exit codes."""


class Failure(Exception):
    """The answer is bad. Each argument is one message."""

    exit_code = 1


class Misuse(Failure):
    """The command line is wrong."""

    exit_code = 2
