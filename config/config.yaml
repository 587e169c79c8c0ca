# This study measures how many samples a student needs to recover its teacher.
# A key that is left out takes its default. `qsweep plan` checks this file and estimates its cost.
output: results

sweeps:                      # each entry runs all combinations of its values; no run is repeated
  - d: [4, 8, 16, 32]        # the dimension of an input
    m_star: 1                # the teacher's hidden units: a value, a list, or a share of d like 0.25d
    alpha: auto              # the sample ratio n/d: auto, a list, or {start: 2, stop: 6, step: 0.25}
    seeds: 100               # how many random instances to train at each sample size
  - d: 8
    m_star: [1, 2, 3, 4, 5, 6, 7, 8, 10, 12]
  - d: 16
    m_star: [1, 2, 4, 8, 16]

# Any model or training key may also stand in a sweep entry. Give a list to compare values.
model:
  teacher: gaussian          # or orthonormal
  # m: 0.5d                  # the student's hidden units; d if left out
  # label_noise: 0.1         # the standard deviation of noise on the labels

training:
  engine: gd                 # gradient descent; or gd-exact (every step), flow (gradient flow)
  learning_rate: auto        # auto picks a stable rate for each run; or a number, like the paper's 0.003
  threshold: auto            # a run recovers when its population loss falls below this;
                             # auto is 1e-5, unless the teacher is tiny or huge
  # weight_decay: 0.01

fit:
  confidence: 0.95           # the level of all intervals
  min_recovered: 0.7         # the paper's fit uses an alpha if at least this share of seeds recover
