"""Slurm's states, reasons and errors, as far as they mean something certain.

From its pages on job state codes and job reason codes. Whatever is not listed here is shown to
the user again and again, and waited out, so a word that a later Slurm adds ends no job and no
sweep.
"""

import re

PENDING, RUNNING, COMPLETING = "PENDING", "RUNNING", "COMPLETING"
WAITING = {PENDING, "REQUEUE_HOLD"}  # the states that have a reason
FORGOTTEN = "no longer known"  # ours, for a job that squeue does not list
# The base states that end a job. All others are flags, as REVOKED and SPECIAL_EXIT are.
ENDED = {
    *["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "PREEMPTED"],
    *["NODE_FAIL", "BOOT_FAIL", FORGOTTEN],
}
ORDINARY_STATES = {*ENDED, PENDING, RUNNING, COMPLETING, "CONFIGURING", "STAGE_OUT", "SIGNALING"}

# Reasons for pending. "None" may stand between two sightings of another.
UNCONSIDERED = {"None", "WaitingForScheduling"}
ORDINARY_REASONS = {*UNCONSIDERED, "Priority", "Resources", "Prolog", "Cleaning", "FedJobLock"}
# The job breaks a limit on single jobs. Not PartitionNodeLimit, which nodes that are down give too.
OVER_A_LIMIT = re.compile(
    "PartitionTimeLimit|PartitionConfig|MaxMemPerLimit|BadConstraints|NotAllowed|use this partition"
    "|(QOS|Assoc)(Max.*Per(Job|Node)|Min)"
)
# Slurm's own hold after a failed launch, which lasts until somebody releases it.
HELD_AFTER_LAUNCH = re.compile("requeued.held|JobHoldMaxRequeue")

# Errors of sbatch. After any other, the job may have been accepted all the same.
QUEUE_FULL = re.compile("(Max|Grp)Submit")
BAD_REQUEST = re.compile(
    "Invalid (partition|account|qos|feature|generic|license|wckey)|specification invalid"
    "|(time limit|reservation) is invalid|node configuration is not available|Memory required"
    "|not permitted to use|Access denied to|(QOS|Assoc)(Max.*Per(Job|Node)|Min)"
    "|unrecognized option|configuration source|sbatch: not found"
)

# Reasons and errors that a smaller request may cure.
TOO_LONG = re.compile("PartitionTimeLimit|MaxWall|MinutesPerJob|time limit is invalid")
TOO_LARGE = re.compile("MaxMem|Memory (specification|required)|node configuration is not")
