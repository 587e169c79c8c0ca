# This study compares measured errors with theory at extensive width, where m* ∝ d and n ∝ d².
# See docs/science/extensive.md.
output: results/extensive
extensive_figures: true

model:
  sensing: centred
  init: gaussian

training:
  engine: erm

sweeps:
  # mse.pdf: the error against the sample size, at several weight decays.
  - &errors
    d: 50
    m_star: 0.5d
    weight_decay: [0.02, 0.2, 1]
    n_over_d2: {start: 0.05, stop: 0.6, step: 0.05}
    seeds: 12
  - {<<: *errors, d: 100, seeds: 4}

  # double_descent.pdf: the same, with noisy labels.
  - d: 100
    m_star: 0.3d
    m: 0.4d
    delta: 0.5
    weight_decay: [0.02, 0.2, 1]
    n_over_d2: [0.05, 0.1, 0.15, 0.2, 0.2274, 0.26, 0.29, 0.3205, 0.35, 0.4, 0.5, 0.6]
    seeds: 4

  # Message passing, to compare with the Bayes-optimal error in both figures above.
  - &amp {d: 100, m_star: 0.5d, engine: amp, n_over_d2: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.45, 0.6], seeds: 3}
  - {<<: *amp, m_star: 0.3d, delta: 0.5}

  # spectrum.pdf: the student's eigenvalues.
  - {d: 200, m_star: 0.5d, delta: [0, 0.5], weight_decay: 0.2, n_over_d2: [0.15, 0.3, 0.6], seeds: 3}

  # width.pdf: the error against the student's width.
  - d: 100
    m_star: 0.4d
    m: [5, 10, 15, 20, 25, 30, 40, 50, 60, 80, 100]
    delta: 0.25
    weight_decay: 0.2
    n_over_d2: [0.2, 0.35, 0.6]
    seeds: 4

  # recovery_threshold.pdf: the recovery threshold against the teacher's width.
  - d: [20, 30]
    m_star: [0.1d, 0.2d, 0.3d, 0.5d, 0.7d]
    sensing: [rank-one, centred]
    engine: flow
    seeds: 10
    certify: false

  # starts.pdf: one trained student, and the mean of students from many starts.
  - d: 50
    m_star: 0.5d
    m: 0.5d
    sensing: rank-one
    starts: [1, 16]
    engine: flow
    max_time: 1000
    n_over_d2: {start: 0.05, stop: 0.45, step: 0.05}
    seeds: 3
    certify: false
