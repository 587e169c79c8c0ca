# The study that store/ holds, as the release of format 3 computed it. Never regenerate it.
sweeps:
  # One wrong run each: a small spectral start, a flow stopped at a kink, a minimiser and a flow
  # that did not see faint inputs.
  - {d: 16, n: 64, seeds: 1, m: 1, init: spectral, max_steps: 0, certify: false}
  - {d: 64, n: 1024, seeds: [1], m: 1, init: gaussian, engine: flow, loss: amplitude, certify: false}
  - {d: 6, m_star: 6, n: 100, seeds: 1, covariance_exponent: 10, label_noise: 1e-3, engine: erm, threshold: 0}
  - {d: 12, m_star: 12, n: 200, seeds: 1, covariance_exponent: 10, label_noise: 1e-3, engine: flow, threshold: 0}
  # Sound runs beside those.
  - {d: 16, n: 64, seeds: 1, m: 1, init: gaussian, max_steps: 0, certify: false}
  - {d: 8, n: 48, seeds: 1, m: 1, init: gaussian, engine: gd-exact, loss: amplitude, learning_rate: 0.1, certify: false}
  - {d: 6, n: 60, seeds: 1, covariance_exponent: 1, engine: [erm, flow], certify: false}
  - {d: 8, n: 80, seeds: 1, engine: erm, certify: false}
