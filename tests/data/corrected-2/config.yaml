# The study that store/ holds, as the release of format 2 computed it. Never regenerate it.
sweeps:
  # One wrong run each: an unstable automatic rate, two runs with nothing to gain, a false optimum.
  - {d: 3, n: 1, seeds: [82], sensing: goe, m: 7, init_scale: 1e-3, delta: 1, learning_rate: auto}
  - {d: 8, n: 80, seeds: 1, engine: erm, threshold: 0, max_steps: 5000, certify: false}
  - {d: 4, m_star: 8, n: 40, seeds: 1, engine: gd-exact, label_noise: 1e-8, threshold: 0, max_steps: 1e6}
  - {d: 6, m_star: 6, n: 100, seeds: 1, covariance_exponent: 10, label_noise: 1e-3, m: 2, engine: flow, threshold: 0}
  # Sound runs: beside each of those, and unstable at a rate that was given.
  - {d: 3, n: 1, seeds: 1, sensing: goe, m: 7, init_scale: 1e-3, delta: 1, learning_rate: auto}
  - {d: 8, n: 80, seeds: 1, engine: erm, threshold: 0, max_steps: 20, certify: false}
  - {d: 4, m_star: 8, n: 40, seeds: 1, engine: gd-exact, threshold: 0, max_steps: 1e6, certify: false}
  - {d: 4, n: [5, 30], seeds: 1, covariance_exponent: 1, certify: false}
  - {d: 4, n: 30, seeds: 1, learning_rate: 0.5, certify: false}
