# This study trains students of few hidden units on a teacher of one (phase retrieval).
# It asks which students recover, and how the shape of the loss explains that.
# See docs/science/landscape.md.
output: results/landscape

model: {m: 1, init: gaussian}
training: {engine: flow, learning_rate: auto}
jobs: {minutes: 0.5}  # short jobs, because runs near a recovery threshold differ much in cost

sweeps:
  # The share of seeds that recover. A student of one unit is still trapped at sample sizes
  # well above those at which students of two or four units find the teacher.
  - {d: [16, 32, 64, 128], alpha: {start: 1.5, stop: 7, step: 0.5}, seeds: 40, certify: false}
  - {d: [256, 512], alpha: [3, 3.5, 4, 4.5, 5, 6, 7], seeds: 20, certify: false}
  - {d: [16, 32, 64], m: [2, 4], alpha: {start: 1.4, stop: 3.2, step: 0.2}, seeds: 40, certify: false}
  - {d: 128, m: [2, 4], alpha: {start: 1.8, stop: 3.2, step: 0.2}, seeds: 16, certify: false}
  - {d: 256, m: [2, 4], alpha: {start: 1.7, stop: 3.2, step: 0.3}, seeds: 8, certify: false}
  - {d: 512, m: 2, alpha: [2, 2.3, 2.6, 3.2], seeds: 8, certify: false}
  - {d: 512, m: 4, alpha: [2.3, 2.6, 2.9, 3.2], seeds: 8, certify: false}

  # The Hessian along a few of those runs, near their recovery threshold.
  - {d: 128, alpha: 4, seeds: 20, certify: false, record: [hessian]}

  # The Hessian at a random start.
  - d: 512
    alpha: {start: 0.5, stop: 5, step: 0.5}
    seeds: 4
    certify: false
    loss: normalised
    loss_offset: [0.01, 0.1, 1]
    constraint: sphere
    max_steps: 0
    record: [hessian]

  # The two spectral starts, which are computed from the data. They are scored without training.
  - d: [64, 512]
    alpha: [0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5]
    seeds: 8
    certify: false
    init: [spectral, optimal-spectral]
    max_steps: 0

  # Training with noise (temperature), on the unit sphere. The noise keeps the loss high,
  # so the loss threshold here corresponds to an overlap of 3/4 with the teacher.
  - d: 64
    alpha: {start: 2, stop: 6, step: 0.5}
    seeds: 24
    certify: false
    teacher: orthonormal
    constraint: sphere
    engine: sgd
    temperature: [0, 0.001, 0.003, 0.009]
    learning_rate: 0.02
    max_steps: 10000
    threshold: 0.5
