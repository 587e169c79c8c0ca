# A key that is left out takes its default. `qsweep plan` checks this file and estimates its cost.
output: results

sweeps:                      # each entry is a grid; a run in two grids is computed once
  - d: [4, 8, 16, 32]        # input dimension
    m_star: 1                # teacher width: a value, a list, or a share of d like 0.25d
    alpha: auto              # n/d: or a list, or {start: 2, stop: 6, step: 0.25}
    seeds: 100
  - d: 8
    m_star: [1, 2, 3, 4, 5, 6, 7, 8, 10, 12]
  - d: 16
    m_star: [1, 2, 4, 8, 16]

# Any model or training key may also stand in a sweep entry. A list makes it an axis.
model:
  teacher: gaussian          # or orthonormal
  # m: 0.5d                  # student width
  # label_noise: 0.1

training:
  engine: gd                 # or gd-exact, flow
  learning_rate: auto        # stable for each instance; or a number, like the paper's 0.003
  threshold: auto            # on the population loss: 1e-5, unless the teacher is tiny or huge
  # weight_decay: 0.01

fit:
  confidence: 0.95
  min_recovered: 0.7
