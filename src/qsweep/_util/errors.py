"""qsweep's exceptions and warnings, and the phrases by which a job's log is interpreted."""

GPU_FAILED = "the GPU failed"  # begins the message of every GPU error
# Phrases that a job writes to its log. The Slurm executor reads them to tell how the job ended.
FINISHED, FAILED, STOPPED, SAVED = "finished", "failed: ", "stopped by a signal", "saved, with"


class QsweepError(ValueError):
    """An error in the user's input or environment. Commands print it without a traceback."""


class PluginError(QsweepError):
    """The error for a user's plugin that raised an exception or returned an invalid result."""


class InputLawWarning(UserWarning):
    """A warning that inputs clearly do not follow the distribution that scores the student.

    The population loss is an expectation over that distribution, so it would be misleading.
    """


class LearningRateWarning(UserWarning):
    """A warning that training oscillated or diverged. Its message names a learning rate to try."""
