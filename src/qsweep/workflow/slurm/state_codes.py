"""Slurm's job states, pending reasons and sbatch errors, sorted by what they mean for a job.

The names come from the pages "Job State Codes" and "Job Reason Codes" of Slurm's documentation.
Only those with a certain meaning are listed. The supervisor reports any other state or reason to
the user and keeps waiting, so a name that a later Slurm adds ends no job and no sweep.
"""

import re

PENDING, RUNNING, COMPLETING = "PENDING", "RUNNING", "COMPLETING"
WAITING = {PENDING, "REQUEUE_HOLD"}  # the states in which Slurm gives a reason for waiting
FORGOTTEN = "no longer known"  # qsweep's own state, for a job that squeue does not list
# The states of a job that has ended. Names such as REVOKED and SPECIAL_EXIT are left out, because
# they are flags on top of a base state.
ENDED = {
    *["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "PREEMPTED"],
    *["NODE_FAIL", "BOOT_FAIL", FORGOTTEN],
}
# The states that are not worth a warning.
ORDINARY_STATES = {*ENDED, PENDING, RUNNING, COMPLETING, "CONFIGURING", "STAGE_OUT", "SIGNALING"}

# Pending reasons which mean that the scheduler has not yet looked at the job. "None" can appear
# briefly between two reports of another reason.
UNCONSIDERED = {"None", "WaitingForScheduling"}
# The pending reasons that are not worth a warning.
ORDINARY_REASONS = {*UNCONSIDERED, "Priority", "Resources", "Prolog", "Cleaning", "FedJobLock"}
# Pending reasons which mean that the job exceeds a limit on single jobs, so that waiting will not
# help. PartitionNodeLimit is left out, because Slurm also reports it while nodes are down.
OVER_A_LIMIT = re.compile(
    "PartitionTimeLimit|PartitionConfig|MaxMemPerLimit|BadConstraints|NotAllowed|use this partition"
    "|(QOS|Assoc)(Max.*Per(Job|Node)|Min)"
)
# Pending reasons of a job that Slurm holds after a failed launch, until somebody releases it.
HELD_AFTER_LAUNCH = re.compile("requeued.held|JobHoldMaxRequeue")

# Errors of sbatch which show that the job was refused: the user has too many jobs in the queue, or
# the request is invalid. After any other error, Slurm may have accepted the job all the same.
QUEUE_FULL = re.compile("(Max|Grp)Submit")
BAD_REQUEST = re.compile(
    "Invalid (partition|account|qos|feature|generic|license|wckey)|specification invalid"
    "|(time limit|reservation) is invalid|node configuration is not available|Memory required"
    "|not permitted to use|Access denied to|(QOS|Assoc)(Max.*Per(Job|Node)|Min)"
    "|unrecognized option|configuration source|sbatch: not found"
)

# Pending reasons and sbatch errors that asking for less time, or for less memory, may cure.
TOO_LONG = re.compile("PartitionTimeLimit|MaxWall|MinutesPerJob|time limit is invalid")
TOO_LARGE = re.compile("MaxMem|Memory (specification|required)|node configuration is not")
