"""What qsweep raises when the user, not the program, has something to fix."""

GPU_FAILED = "the GPU failed"  # begins the message of any trouble with a card
# What a stage writes to its log.
FINISHED, FAILED, STOPPED, SAVED = "finished", "failed: ", "stopped by a signal", "saved, with"


class QsweepError(ValueError):
    """Bad input or a bad environment. Commands print the message without a traceback."""


class PluginError(QsweepError):
    """A user's own piece raised an error, or returned what it must not."""


class InputLawWarning(UserWarning):
    """Inputs are plainly not of the law under which the population loss will be taken."""


class LearningRateWarning(UserWarning):
    """Descent oscillated or diverged; the message names a rate that would be stable."""
